// Turns backward's tables into an ordered schedule, where items add to an inner tile in the order in which they start.
#pragma once

#include <span>
#include <vector>

#include "attention/schedule.h"

namespace magi {

struct Turns {
  std::vector<Item> items;
  std::vector<Run> runs;
};

// Keeps the order of the items, and of their inner tiles.
Turns order_turns(std::span<const Item> items, std::span<const Run> runs);

// For items that are scattered over the inner tiles. It plays through a launch on `takers` blocks, with one unit of
// `heads` heads after another, and picks the order of each job's steps. The first `lists` units get a list each.
Turns list_turns(std::span<const Item> items, std::span<const Run> runs, int inner_tiles, int heads, int lists,
                 int takers);

}  // namespace magi
