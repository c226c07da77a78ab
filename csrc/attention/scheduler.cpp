#include "attention/scheduler.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace magi {
namespace {

using Edges = std::span<const int64_t>;

// The tile that holds a row, and the first tile that starts at or after it.
int tile_of(Edges edges, int64_t row) { return std::ranges::upper_bound(edges, row) - edges.begin() - 1; }
int tile_from(Edges edges, int64_t row) { return std::ranges::lower_bound(edges, row) - edges.begin(); }

// What a slice has of one query tile: its rows, the key tiles that some of them see, and those that all see whole.
struct Piece {
  int slice, rows, some_first, some_stop, all_first, all_stop;
};

std::vector<std::vector<Piece>> cut_into_pieces(std::span<const int64_t> slices, Edges q_edges, Edges k_edges) {
  std::vector<std::vector<Piece>> pieces(q_edges.size() - 1);
  for (int slice = 0; slice < int(slices.size() / 6); ++slice) {
    const int64_t* const bounds = &slices[6 * size_t(slice)];
    const int64_t k0 = bounds[2], k1 = bounds[3], lo = bounds[4], hi = bounds[5];
    for (int tile = tile_of(q_edges, bounds[0]); q_edges[tile] < bounds[1]; ++tile) {
      const int64_t q0 = std::max(bounds[0], q_edges[tile]), q1 = std::min(bounds[1], q_edges[tile + 1]);
      pieces[tile].push_back({slice, int(q1 - q0), tile_of(k_edges, std::max(k0, q0 + lo)),
                              tile_from(k_edges, std::min(k1, q1 + hi)), tile_from(k_edges, std::max(k0, q1 - 1 + lo)),
                              tile_of(k_edges, std::min(k1, q0 + hi + 1))});
    }
  }
  return pieces;
}

// Sweeps over one query tile's key tiles, counting the pieces that touch each and the rows that see it whole.
void add_runs(Tables& tables, int tile, int rows, std::vector<Piece>& pieces) {
  struct Change {
    int place, pieces, rows;
  };
  std::vector<Change> changes;
  changes.reserve(4 * pieces.size());
  for (const Piece& piece : pieces) {
    changes.insert(changes.end(), {{piece.some_first, 1, 0}, {piece.some_stop, -1, 0}});
    if (piece.all_first >= piece.all_stop) continue;
    changes.insert(changes.end(), {{piece.all_first, 0, piece.rows}, {piece.all_stop, 0, -piece.rows}});
  }
  std::ranges::sort(changes, {}, &Change::place);
  std::ranges::sort(pieces, {}, &Piece::some_first);

  Change sum{};
  auto next = pieces.begin();
  std::vector<Piece> touching;
  for (const Change& change : changes) {
    if (sum.place < change.place && sum.rows == rows) {
      tables.runs.push_back({{tile}, sum.place, change.place, -1});
    } else if (sum.pieces > 0) {
      for (int inner = sum.place; inner < change.place; ++inner) {
        tables.runs.push_back({{tile}, inner, inner + 1, int(tables.member_offsets.size()) - 1});
        while (next != pieces.end() && next->some_first <= inner) touching.push_back(*next++);
        std::erase_if(touching, [&](const Piece& piece) { return piece.some_stop <= inner; });
        for (const Piece& piece : touching) tables.members.push_back(piece.slice);
        tables.member_offsets.push_back(tables.members.size());
      }
    }
    sum = {change.place, sum.pieces + change.pieces, sum.rows + change.rows};
  }
}

// A column's runs start and stop just where a row of full tiles differs from the row before it, so the work is
// linear in the runs and not in the tiles.
std::vector<Run> transpose(const std::vector<Run>& runs, int rows, int columns) {
  std::vector<std::vector<Run>> by_column(columns);
  std::vector<int> since(columns, -1), above, here, bounds;
  auto run = runs.begin();
  for (int row = 0; row <= rows; ++row, above.swap(here), here.clear(), bounds.clear()) {
    const auto row_start = run;
    for (; run != runs.end() && run->outer == row; ++run) {
      if (run->pattern < 0) here.insert(here.end(), {run->first, run->stop});
    }
    std::ranges::merge(above, here, std::back_inserter(bounds));
    for (size_t i = 0; i < bounds.size(); i += 2) {
      for (int column = bounds[i]; column < bounds[i + 1]; ++column) {
        if (since[column] >= 0) by_column[column].push_back({{column}, since[column], row, -1});
        since[column] = since[column] < 0 ? row : -1;
      }
    }
    for (const Run& partial : std::span(row_start, run)) {
      if (partial.pattern >= 0) by_column[partial.first].push_back({{partial.first}, row, row + 1, partial.pattern});
    }
  }
  std::vector<Run> transposed;
  for (const auto& column : by_column) transposed.insert(transposed.end(), column.begin(), column.end());
  return transposed;
}

// Items that run together should read the same inner tiles, so a document's items stay together: those of
// neighbouring tiles that visit none of an earlier document's. The longest go first, among documents and in each.
void add_items(Tables& tables, Edges edges) {
  const int tiles = edges.size() - 1, runs = tables.runs.size();
  std::vector<int> document(tiles), longest;
  int reached = 0, last_stop = -1, busy = 0, ends_shared = 0;
  for (int tile = 0, run = 0; tile < tiles; ++tile) {
    Item item{int(edges[tile]), int(edges[tile + 1] - edges[tile]), tile, kFinal, run, run, 0, 0};
    for (; run < runs && tables.runs[run].outer == tile; ++run)
      item.steps += tables.runs[run].stop - tables.runs[run].first;
    item.stop_run = run;
    tables.items.push_back(item);
    if (item.steps == 0) continue;

    const int first = tables.runs[item.first_run].first, stop = tables.runs[run - 1].stop;
    if (first >= reached) longest.push_back(0);
    document[tile] = longest.size() - 1;
    longest.back() = std::max(longest.back(), item.steps);
    tables.reach = std::max(tables.reach, stop - first);
    busy += 1, ends_shared += stop == last_stop, last_stop = stop, reached = std::max(reached, stop);
  }
  tables.nested = longest.size() == 1 && 2 * ends_shared > busy;
  std::ranges::stable_sort(tables.items, {}, [&](const Item& item) {
    return item.steps ? std::tuple(-longest[document[item.tile]], document[item.tile], -item.steps)
                      : std::tuple(0, 0, 0);
  });
}

}  // namespace

Tables build_tables(std::span<const int64_t> slices, Edges q_edges, Edges k_edges, bool by_key) {
  Tables tables;
  tables.member_offsets.push_back(0);
  auto pieces = cut_into_pieces(slices, q_edges, k_edges);
  for (size_t tile = 0; tile < pieces.size(); ++tile)
    add_runs(tables, tile, q_edges[tile + 1] - q_edges[tile], pieces[tile]);
  if (by_key) tables.runs = transpose(tables.runs, q_edges.size() - 1, k_edges.size() - 1);
  add_items(tables, by_key ? k_edges : q_edges);
  return tables;
}

// Each run paints its inner tiles with its item's, and is cut where it finds another colour. Painting merges
// stretches, so the work is linear in the runs.
Turns order_turns(std::span<const Item> items, std::span<const Run> runs) {
  Turns turns;
  std::map<int, int> last{{0, -1}};  // From an inner tile on, the last outer tile to visit.
  const auto stretch_from = [&](int tile) {
    return last.emplace(tile, std::prev(last.upper_bound(tile))->second).first;
  };
  for (Item item : items) {
    const auto own = runs.subspan(item.first_run, item.stop_run - item.first_run);
    item.first_run = turns.runs.size();
    for (const Run& run : own) {
      const auto stop = stretch_from(run.stop), first = stretch_from(run.first);
      for (auto stretch = first; stretch != stop; ++stretch)
        turns.runs.push_back({{stretch->second}, stretch->first, std::next(stretch)->first, run.pattern});
      first->second = item.tile;
      last.erase(std::next(first), stop);
    }
    item.stop_run = turns.runs.size();
    turns.items.push_back(item);
  }
  return turns;
}

}  // namespace magi
