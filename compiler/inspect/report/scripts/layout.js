// Lays a graph out in ranks from the top down, by Sugiyama's method.
//
// An item is a box, or a frame around the items of an open module. A frame is laid out by itself,
// and is then one large cell of the frame around it. Each box's result is one wire, however many
// boxes read it. A wire has a lane in each rank that it passes, and a port where it crosses a
// frame's edge. So no wire runs behind a box.

const SPACE = { cell: 18, lane: 9, rank: 22, margin: 14, title: 22 };
const WIDEST_RANK = 1100; // unless one item alone is wider
const SWEEPS = 3;
// A chain of items should be straight, and so should a lane. An item that follows no other goes to
// the middle, and the link between an item and a lane bends as it must.
const PULL = { straight: 1, middle: 1e-4, bent: 1e-8 };

// `frame.items` each follow all that they read. A box has a `width`, a `height`, and the boxes that
// it `reads`. Gives each item `x` and `y`, and each box the `path` of its wire.
function layOut(frame) {
  const boxes = boxesIn(frame);
  for (const box of boxes) Object.assign(box, { readers: [], path: "" });
  for (const box of boxes) for (const read of box.reads) read.readers.push(box);
  arrange(frame);
  place(frame, 0, 0);
}

const boxesIn = (item) => (item.items ? item.items.flatMap(boxesIn) : [item]);

// Sizes an item, and finds the wires that it `takes` and `gives`.
function arrange(item) {
  const inside = new Set(boxesIn(item));
  item.takes = distinct([...inside].flatMap((box) => box.reads)).filter((box) => !inside.has(box));
  item.gives = [...inside].filter((box) => box.readers.some((reader) => !inside.has(reader)));
  if (!item.items) return;
  item.items.forEach(arrange);
  const { ranks, links } = cellsOf(item);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const rank of ranks.toReversed()) align(rank, (cell) => cell.below, -1);
    for (const rank of ranks) align(rank, (cell) => cell.above, 1);
  }
  measure(item, ranks);
  item.links = links;
}

// Each item goes just above its first reader, unless that rank is full. Ports take the first rank.
function assignRanks(items) {
  const makerOf = new Map(items.flatMap((item) => item.gives.map((wire) => [wire, item])));
  const makers = (item) => item.takes.flatMap((wire) => makerOf.get(wire) ?? []);
  const earliest = (item) => largest(makers(item).map((maker) => maker.rank)) + 1;
  for (const item of items) item.rank = earliest(item);
  const latest = new Map();
  for (const item of items.toReversed()) {
    item.rank = latest.get(item) ?? item.rank;
    for (const maker of makers(item))
      latest.set(maker, Math.min(latest.get(maker) ?? Infinity, item.rank - 1));
  }
  const widths = [];
  for (const item of items) {
    item.rank = Math.max(item.rank, earliest(item));
    while (widths[item.rank] + item.width > WIDEST_RANK) item.rank++;
    widths[item.rank] = (widths[item.rank] ?? 0) + item.width;
  }
  return widths.length;
}

// The cells of each rank, which are items, lanes and ports, and the links between adjacent ranks.
function cellsOf(frame) {
  const last = assignRanks(frame.items);
  const [ranks, links] = [between(0, last).map(() => []), []];
  const add = (cell) => {
    ranks[cell.rank].push(Object.assign(cell, { x: 0, above: [], below: [] }));
    return cell;
  };
  const lane = (rank) => add({ rank, width: 0, height: 0, isLane: true });
  frame.items.forEach(add);
  frame.entries = new Map(frame.takes.map((wire) => [wire, lane(0)]));
  frame.exits = new Map(frame.gives.map((wire) => [wire, lane(last)]));

  const starts = [
    ...frame.entries,
    ...frame.items.flatMap((item) => item.gives.map((wire) => [wire, item])),
  ];
  const ends = [
    ...frame.exits,
    ...frame.items.flatMap((item) => item.takes.map((wire) => [wire, item])),
  ];
  const endsOf = Map.groupBy(ends, ([wire]) => wire);
  for (const [wire, start] of starts) {
    const readers = Map.groupBy(
      endsOf.get(wire).map(([, cell]) => cell),
      (cell) => cell.rank,
    );
    const lowest = largest([...readers.keys()]);
    for (let from = start; from;) {
      const next = from.rank + 1 < lowest ? lane(from.rank + 1) : null;
      for (const to of [...(readers.get(from.rank + 1) ?? []), ...(next ? [next] : [])]) {
        const link = { wire, from, to };
        for (const list of [links, from.below, to.above]) list.push(link);
      }
      from = next;
    }
  }
  return { ranks, links };
}

// Where a link leaves its cell and where it arrives, across. A cell's `x` is its middle.
const startOf = ({ wire, from }) => from.x + (from.exits?.get(wire).x ?? 0);
const endOf = ({ wire, to }) => to.x + (to.entries?.get(wire).x ?? 0);

// Sorts a rank by the barycentres of its neighbours in one direction, and moves it close to them.
function align(rank, linksOf, direction) {
  const weightOf = ({ from, to }) => (from.isLane === to.isLane ? PULL.straight : PULL.bent);
  // Frames line up by their middles. By their ports, equal layers would make a staircase.
  const bendOf = (link) =>
    link.from.isLane || link.to.isLane ? startOf(link) - endOf(link) : link.from.x - link.to.x;
  for (const cell of rank) {
    const links = linksOf(cell);
    const pulls = links.map((link) => weightOf(link) * bendOf(link));
    const gravity = cell.isLane ? 0 : PULL.middle;
    const weight = sum(links.map(weightOf)) + gravity;
    cell.x += weight && (direction * sum(pulls) - gravity * cell.x) / weight;
  }
  rank.sort((a, b) => Math.round(a.x) - Math.round(b.x));
  spread(rank);
}

// Moves the cells of a rank apart as little as it can, by pooling adjacent violators.
function spread(rank) {
  const blocks = [];
  const middle = (block) => block.moment / block.weight;
  let offset = 0;
  for (const [n, cell] of rank.entries()) {
    const before = rank[n - 1];
    if (before)
      offset +=
        (before.width + cell.width) / 2 + (before.isLane && cell.isLane ? SPACE.lane : SPACE.cell);
    const weight = cell.isLane ? 1 : 1e6;
    const block = { cells: [[cell, offset]], weight, moment: weight * (cell.x - offset) };
    while (blocks.length && middle(blocks.at(-1)) > middle(block)) {
      const earlier = blocks.pop();
      block.cells = earlier.cells.concat(block.cells);
      block.weight += earlier.weight;
      block.moment += earlier.moment;
    }
    blocks.push(block);
  }
  for (const block of blocks)
    for (const [cell, offset] of block.cells) cell.x = middle(block) + offset;
}

// Sizes a frame around its cells, which are then relative to the middle of its top edge.
function measure(frame, ranks) {
  const cells = ranks.flat();
  const left = cells.reduce((x, cell) => Math.min(x, cell.x - cell.width / 2), Infinity);
  const right = cells.reduce((x, cell) => Math.max(x, cell.x + cell.width / 2), -Infinity);
  for (const cell of cells) cell.x -= (left + right) / 2;
  let y = 0;
  for (const [n, rank] of ranks.entries()) {
    const bends = rank.flatMap((cell) =>
      cell.above.map((link) => Math.abs(startOf(link) - endOf(link))),
    );
    const gap = n === 1 || n === ranks.length - 1 ? SPACE.margin : SPACE.rank;
    y += n && gap + Math.min(largest(bends) / 14, 2 * SPACE.rank);
    const bottom = y + (n ? largest(rank.map((cell) => cell.height)) : SPACE.title);
    for (const cell of rank) Object.assign(cell, { y, bottom });
    y = bottom;
  }
  Object.assign(frame, { width: right - left + 2 * SPACE.margin, height: y });
}

// Draws the wires of a frame whose top edge has its middle at x, y, and moves its items there.
function place(frame, x, y) {
  for (const link of frame.links) {
    const { wire, from, to } = link;
    const [start, end] = [x + startOf(link), x + endOf(link) + fanOf(link)].map(Math.round);
    const [top, bottom, arrival] = [y + from.y + from.height, y + from.bottom, y + to.y];
    const middle = (bottom + arrival) / 2;
    wire.path += `M${start},${top}V${bottom}C${start},${middle} ${end},${middle} ${end},${arrival}`;
  }
  for (const item of frame.items) {
    Object.assign(item, { x: x + item.x, y: y + item.y });
    if (item.items) place(item, item.x, item.y);
  }
}

// The wires into a box arrive side by side, in the order in which they come.
function fanOf(link) {
  const { isLane, items, above, width } = link.to;
  if (isLane || items) return 0;
  const place = above.toSorted((a, b) => startOf(a) - startOf(b)).indexOf(link);
  return (place - (above.length - 1) / 2) * Math.min(2 * SPACE.lane, (0.8 * width) / above.length);
}
