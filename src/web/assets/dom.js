// Views describe elements, and `paint` brings the document into line, so that focus, selection and scrolling outlast
// an update. Nothing here parses HTML: a string can only become text.

/**
 * Attributes, `on…` handlers, `style` as an object, `key` for an element that may move among its siblings,
 * and `painted`, which is called with the element after each update.
 * @typedef {Record<string, any>} Props
 */
/** @typedef {{tag: string, props: Props, children: (Sketch | string)[]}} Sketch */
/** @typedef {Sketch | string | number | false | null | undefined | Contents} Content */
/** @typedef {Array<Content>} Contents */

const SVG_TAGS = new Set(['svg', 'path', 'line']);
/** Control characters but for tabs and line breaks, and those that reorder text. */
const ACTIVE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** @type {WeakMap<Node, Sketch>} */
const sketches = new WeakMap();
/** @type {() => Content} */
let page = () => null;
let isDue = false;
const root = document.body.appendChild(document.createElement('div'));

/** Writes active characters as the command line does. @param {string} text */
export const plain = (text) => text.replace(ACTIVE, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`);

/** @param {Content} content @returns {(Sketch | string)[]} */
function flatten(content) {
  if (Array.isArray(content)) return content.flatMap(flatten);
  if (content === false || content == null || content === '') return [];
  return [typeof content === 'object' ? content : plain(String(content))];
}

/**
 * @param {string} selector a tag and its classes, as in `td.number`
 * @param {Props} props
 * @param {Content[]} children
 * @returns {Sketch}
 */
export function h(selector, props = {}, ...children) {
  const [tag, ...classes] = selector.split('.');
  const allClasses = [...classes, props.class].filter(Boolean).join(' ') || null;
  return { tag, props: { ...props, class: allClasses }, children: flatten(children) };
}

/** @param {HTMLElement} element @param {string} name @param {any} value @param {any} old */
function setProp(element, name, value, old) {
  if (name === 'key' || name === 'painted' || value === old) return;
  if (name === 'style') {
    for (const key in { ...old, ...value }) element.style.setProperty(key, value?.[key] ?? '');
  } else if (name.startsWith('on') || name === 'value' || name === 'selected') {
    Reflect.set(element, name, value ?? null);
  } else if (value === false || value == null) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true ? '' : plain(String(value)));
  }
}

/** @param {Sketch | string | undefined} sketch */
const identity = (sketch) => (typeof sketch === 'object' ? `${sketch.tag} ${sketch.props.key ?? ''}` : '');

/** @param {Sketch | string} sketch @returns {ChildNode} */
function create(sketch) {
  if (typeof sketch === 'string') return document.createTextNode(sketch);
  const space = SVG_TAGS.has(sketch.tag) ? '2000/svg' : '1999/xhtml';
  return document.createElementNS(`http://www.w3.org/${space}`, sketch.tag);
}

/** @param {Element} parent @param {(Sketch | string)[]} children @param {(() => void)[]} afterwards */
function paint(parent, children, afterwards) {
  const spare = Map.groupBy(parent.childNodes, (node) => identity(sketches.get(node)));
  const nodes = children.map((child) => spare.get(identity(child))?.shift() ?? create(child));
  spare.forEach((unused) => unused.forEach((node) => node.remove()));
  let next = parent.firstChild;
  children.forEach((child, position) => {
    const node = nodes[position];
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (typeof child === 'string') {
      if (node.nodeValue !== child) node.nodeValue = child;
      return;
    }
    const element = /** @type {HTMLElement} */ (node);
    const old = sketches.get(node)?.props ?? {};
    for (const name in { ...old, ...child.props }) setProp(element, name, child.props[name], old[name]);
    sketches.set(node, child);
    paint(element, child.children, afterwards);
    if (child.props.painted) afterwards.push(() => child.props.painted(element));
  });
}

/** Draws the page again, once for any number of calls in a frame. */
export function repaint() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    /** @type {(() => void)[]} */
    const afterwards = [];
    paint(root, flatten(page()), afterwards);
    afterwards.forEach((call) => call());
  });
}

/** @param {() => Content} view */
export function mount(view) {
  page = view;
  repaint();
}
