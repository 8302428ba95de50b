// The map of the nodes. It is a canvas, since an element for each of 10,000 would make every update slow.

/** @import {Layout} from './map-layout.js' */
/** @import {NodeMap, Resource} from './types.js' */
import { h, plain, repaint } from './dom.js';
import { counted } from './format.js';
import { layOut, neighbour, nodeAt } from './map-layout.js';
import { amend } from './route.js';
import { RESOURCES } from './widgets.js';

/** @typedef {Resource | 'fullest'} Shading */

/** What the canvas holds. @type {{inputs: unknown[], layout: Layout} | undefined} */
let drawn;
/** The node that the pointer or the arrow keys are on. */
let cursor = -1;

/** In percent. @param {NodeMap} map @param {Shading} shading @param {number} node */
const fullness = (map, shading, node) =>
  shading === 'fullest' ? Math.max(map.cpu[node] ?? 0, map.memory[node] ?? 0, map.gpu[node] ?? 0) : (map[shading][node] ?? 0);

/** @param {NodeMap} map @param {number} node */
function describe(map, node) {
  const uses = RESOURCES.filter(([resource]) => map[resource][node] !== null).map(([resource, name]) => `${name} ${map[resource][node]}%`);
  return [map.states[node].replace('-', ' '), counted(map.tasks[node], 'task'), ...uses].join(' · ');
}

/** @param {CanvasRenderingContext2D} pen @param {string} text @param {number} width */
function fitted(pen, text, width) {
  const letters = [...plain(text)];
  // Names of nodes and racks differ mostly at their ends.
  let shown = letters.join('');
  for (let cut = 1; cut < letters.length && pen.measureText(shown).width > width; cut++) shown = `…${letters.slice(cut).join('')}`;
  return shown;
}

/** @param {HTMLCanvasElement} canvas @param {NodeMap} map @param {Shading} shading */
function draw(canvas, map, shading) {
  const [style, width] = [getComputedStyle(canvas), canvas.clientWidth];
  const inputs = [canvas, map, shading, width, devicePixelRatio, style.color];
  if (drawn?.inputs.every((input, at) => input === inputs[at])) return;
  const layout = layOut(map, width);
  const { corners, nodeWidth, nodeHeight, hasNames } = layout;
  drawn = { inputs, layout };
  canvas.style.height = `${layout.height}px`;
  [canvas.width, canvas.height] = [width, layout.height].map((length) => Math.round(length * devicePixelRatio));
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
  pen.scale(devicePixelRatio, devicePixelRatio);
  const colour = (/** @type {string} */ name) => style.getPropertyValue(`--${name}`);
  const fill = (/** @type {number} */ x, /** @type {number} */ y, /** @type {number} */ width, /** @type {number} */ height) => {
    if (nodeHeight < 12) return pen.fillRect(x, y, width, height);
    pen.beginPath();
    pen.roundRect(x, y, width, height, hasNames ? 6 : 2);
    pen.fill();
  };
  const write = (/** @type {string} */ text, /** @type {number} */ x, /** @type {number} */ y, /** @type {number} */ width) =>
    pen.fillText(fitted(pen, text, width), x, y);

  pen.fillStyle = colour('track');
  corners.forEach(({ x, y }) => fill(x, y, nodeWidth, nodeHeight));
  for (const [state, nodes] of Map.groupBy(corners.keys(), (node) => map.states[node])) {
    pen.fillStyle = colour(state === 'ready' ? 'running' : state);
    for (const node of nodes) {
      const [{ x, y }, part] = [corners[node], Math.min(fullness(map, shading, node) / 100, 1)];
      const strength = state !== 'ready' ? 1 : part > 0 ? 0.12 + 0.88 * part : 0;
      pen.globalAlpha = hasNames ? 0.22 * strength : strength;
      fill(x, y, nodeWidth, nodeHeight);
      pen.globalAlpha = 1;
      if (hasNames && part > 0) fill(x + 10, y + nodeHeight - 13, (nodeWidth - 20) * part, 5);
      // A hole, so that colour is not the only sign.
      if (!hasNames && state !== 'ready') pen.clearRect(x + nodeWidth / 3, y + nodeHeight / 3, nodeWidth / 3, nodeHeight / 3);
    }
  }
  [pen.fillStyle, pen.font] = [colour('muted'), `${hasNames ? 12 : 10}px ${style.fontFamily}`];
  layout.labels.forEach(({ x, y, text, width }) => write(text, x, y + 11, width));
  if (hasNames) {
    corners.forEach(({ x, y }, node) => {
      const state = map.states[node] === 'ready' ? `${fullness(map, shading, node)}%` : map.states[node].replace('-', ' ');
      [pen.fillStyle, pen.font] = [style.color, `12px ${style.fontFamily}`];
      write(`${state} · ${counted(map.tasks[node], 'task')}`, x + 10, y + 38, nodeWidth - 16);
      pen.font = `600 13px ${style.fontFamily}`;
      write(map.names[node], x + 10, y + 21, nodeWidth - 16);
    });
  }
  // The marks over the canvas were placed by the old layout.
  repaint();
}

/** @param {string} kind @param {number} node */
function mark(kind, node) {
  const corner = drawn?.layout.corners[node];
  if (!drawn || !corner) return null;
  const { nodeWidth, nodeHeight } = drawn.layout;
  return h('span.mark', { key: kind, class: kind, style: { left: `${corner.x}px`, top: `${corner.y}px`, width: `${nodeWidth}px`, height: `${nodeHeight}px` } });
}

/** @param {NodeMap} map @param {Shading} shading @param {string | null} chosenName */
export function nodeMap(map, shading, chosenName) {
  const [chosen, last] = [map.names.indexOf(chosenName ?? ''), map.names.length - 1];
  const moveTo = (/** @type {number} */ node) => {
    if (cursor !== node) repaint();
    cursor = node;
  };
  const under = (/** @type {MouseEvent} */ event) => (drawn ? nodeAt(drawn.layout, { x: event.offsetX, y: event.offsetY }) : -1);
  const open = (/** @type {number} */ node) => amend({ node: map.names[node] ?? null });
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const [layout, from] = [drawn?.layout, Math.min(Math.max(cursor, 0), last)];
    if (!layout || event.altKey || event.ctrlKey || event.metaKey) return;
    const act = {
      ArrowLeft: () => moveTo(Math.max(from - 1, 0)),
      ArrowRight: () => moveTo(Math.min(from + 1, last)),
      ArrowUp: () => moveTo(neighbour(layout, from, -1)),
      ArrowDown: () => moveTo(neighbour(layout, from, 1)),
      Home: () => moveTo(0),
      End: () => moveTo(last),
      Enter: () => open(from),
      Escape: () => open(-1),
    }[event.key];
    if (act) event.preventDefault();
    act?.();
  };
  if (cursor > last) cursor = -1;
  return h('div.map', { key: 'map' },
    h('canvas', {
      tabindex: 0,
      role: 'application',
      'aria-label': `Map of ${counted(map.names.length, 'node')}. Arrow keys move, and Enter opens a node.`,
      painted: (/** @type {HTMLCanvasElement} */ canvas) => draw(canvas, map, shading),
      onpointermove: (/** @type {MouseEvent} */ event) => moveTo(under(event)),
      onclick: (/** @type {MouseEvent} */ event) => open(under(event)),
      onpointerleave: () => moveTo(-1),
      onfocus: () => cursor < 0 && moveTo(Math.max(chosen, 0)),
      onblur: () => moveTo(-1),
      onkeydown,
    }),
    mark('chosen', chosen),
    mark('pointed', cursor),
    h('p.readout', { 'aria-live': 'polite' },
      cursor < 0 ? 'Point at a node, or use the arrow keys. A click or Enter opens it.' : [h('b', {}, map.names[cursor]), ' ', describe(map, cursor)]));
}
