// Where each node lies on the map: racks are blocks, and blocks follow each other like words.

/** @import {NodeMap} from './types.js' */

/** @typedef {{x: number, y: number}} Point */
/**
 * @typedef {object} Layout
 * @property {Point[]} corners of each node
 * @property {(Point & {text: string, width: number})[]} labels
 * @property {number} nodeWidth
 * @property {number} nodeHeight
 * @property {number} height
 * @property {boolean} hasNames there is room to write on the nodes
 */

/** Up to this many, nodes are large enough to carry their names. */
const MOST_NAMED = 60;
const WANTED_HEIGHT = 560;
const LABEL_HEIGHT = 16;
const NARROWEST_LABEL = 36;

/**
 * @param {NodeMap['racks']} racks
 * @param {number} width
 * @param {Point} pitch from one node to the next
 * @param {number} gap
 */
function flow(racks, width, pitch, gap) {
  /** @type {Layout} */
  const layout = { corners: [], labels: [], nodeWidth: pitch.x - gap, nodeHeight: pitch.y - gap, height: 0, hasNames: pitch.x > pitch.y };
  const mostColumns = Math.max(1, Math.floor((width + gap) / pitch.x));
  const margin = layout.hasNames ? 0 : Math.min(pitch.x, 12);
  let [left, top] = [0, 0];
  for (const { name, nodes } of racks) {
    // With few racks each is a band; with many, a block that is wider than it is tall.
    const rows = racks.length <= 4 || layout.hasNames ? 1 : Math.max(1, Math.floor(Math.sqrt(nodes / 2)));
    const columns = Math.min(mostColumns, Math.ceil(nodes / rows));
    const blockWidth = columns * pitch.x - gap;
    if (left > 0 && left + blockWidth > width) [left, top] = [0, layout.height + gap + margin];
    const hasLabel = (name !== null || racks.length > 1) && blockWidth >= NARROWEST_LABEL;
    if (hasLabel) layout.labels.push({ x: left, y: top, text: name ?? 'no rack', width: blockWidth });
    for (let node = 0; node < nodes; node++) {
      const y = top + (hasLabel ? LABEL_HEIGHT : 0) + Math.floor(node / columns) * pitch.y;
      layout.corners.push({ x: left + (node % columns) * pitch.x, y });
      layout.height = Math.max(layout.height, y + layout.nodeHeight);
    }
    left += columns * pitch.x + margin;
  }
  return layout;
}

/** The largest nodes with which the map is not too tall. @param {NodeMap} map @param {number} width @returns {Layout} */
export function layOut({ racks, names }, width) {
  if (names.length <= MOST_NAMED) {
    return flow(racks, width, { x: Math.floor((width + 8) / Math.max(1, Math.floor(width / 150))), y: 68 }, 8);
  }
  for (let side = Math.min(36, Math.floor(Math.sqrt((width * WANTED_HEIGHT) / names.length))); ; side--) {
    const layout = flow(racks, width, { x: Math.max(side, 4), y: Math.max(side, 4) }, side >= 14 ? 2 : 1);
    if (layout.height <= WANTED_HEIGHT || side <= 5) return layout;
  }
}

/** The node under a point, or -1. @param {Layout} layout @param {Point} point */
export function nodeAt({ corners, nodeWidth, nodeHeight }, point) {
  return corners.findIndex(({ x, y }) => x <= point.x && point.x <= x + nodeWidth + 1 && y <= point.y && point.y <= y + nodeHeight + 1);
}

/** The nearest node above or below, or the same one. @param {Layout} layout @param {number} node @param {1 | -1} downwards */
export function neighbour({ corners }, node, downwards) {
  const from = corners[node];
  const distance = (/** @type {Point} */ { x, y }) => ((y - from.y) * downwards > 0 ? Math.abs(y - from.y) + Math.abs(x - from.x) : Infinity);
  return corners.reduce((best, corner, at) => (distance(corner) < distance(corners[best]) ? at : best), node);
}
