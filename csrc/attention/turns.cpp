#include "attention/turns.h"

#include <algorithm>
#include <functional>
#include <map>
#include <queue>
#include <utility>

namespace magi {
namespace {

// In tenths of a step, fitted on an H100: the time from one add to a tile until the next may follow, how much later it
// still follows closely, and what a job costs beyond its steps. They decide speed, and of the result only its rounding.
constexpr int kStep = 10, kLag = 19, kClose = 20, kJob = 30;

// A step that a job has yet to take.
struct Wanted {
  int ready, place;

  auto operator<=>(const Wanted&) const = default;
};

// Has `take` take each step at its time, from `now` on, and returns when the job ends. A tile that an earlier job has
// just left goes first, as it is in L2. Those left long ago fill the gaps, and bring their tile back for later jobs.
// The job waits only when neither kind is left.
int play(std::vector<Wanted>& steps, int now, auto take) {
  std::ranges::sort(steps);
  for (size_t stale = 0, next = 0; stale > 0 || next < steps.size(); now += kStep) {
    while (next < steps.size() && steps[next].ready < now - kClose) steps[stale++] = steps[next++];
    const bool follows = next < steps.size() && (steps[next].ready <= now || stale == 0);
    const Wanted step = steps[follows ? next++ : --stale];
    take(step.place, now = std::max(now, step.ready));
  }
  return now;
}

}  // namespace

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

// The shortest items go first, so that a job ends after those that it follows.
Turns list_turns(std::span<const Item> items, std::span<const Run> runs, int inner_tiles, int heads, int lists,
                 int takers) {
  Turns turns{{items.begin(), items.end()}, {}};
  std::ranges::stable_sort(turns.items, {}, &Item::steps);
  size_t total = 0;
  for (const Item& item : items) total += item.steps;
  turns.runs.reserve(total * heads * lists);

  struct Visit {
    int ready = 0, outer = -1;
  };
  std::priority_queue free_at(std::greater{}, std::vector<int>(takers));
  std::vector<Run> own;
  std::vector<Wanted> wanted;
  for (int list = 0; list < lists; ++list) {
    std::vector<Visit> last(size_t(heads) * inner_tiles);
    const auto last_at = [&](const Run& step) -> Visit& { return last[step.first * heads + step.head]; };
    for (const Item& item : turns.items) {
      own.clear(), wanted.clear();
      for (int head = 0; head < heads; ++head) {
        for (const Run& run : runs.subspan(item.first_run, item.stop_run - item.first_run)) {
          for (int tile = run.first; tile < run.stop; ++tile) own.push_back({{}, tile, {head}, run.pattern});
        }
      }
      for (const Run& step : own) wanted.push_back({last_at(step).ready, int(wanted.size())});
      const int end = play(wanted, free_at.top() + kJob, [&](int place, int now) {
        Run& step = turns.runs.emplace_back(own[place]);
        step.after = std::exchange(last_at(step), {now + kLag, item.tile}).outer;
      });
      free_at.pop(), free_at.push(end);
    }
  }
  int listed = 0;
  for (Item& item : turns.items) item.first_run = listed, item.stop_run = listed += item.steps * heads;
  return turns;
}

}  // namespace magi
