// The end of what a task, or a small job, has written.

/** @import {Content} from './dom.js' */
/** @import {Job, LogLine, TaskPage} from './types.js' */
import { path } from './api.js';
import { h } from './dom.js';
import { watch } from './feeds.js';
import { bytes } from './format.js';
import { card, loaded, remark, total } from './widgets.js';

/** A larger job's output is shown a task at a time. */
const MOST_TASKS = 50;
/** Of each stream of each attempt. */
const TAIL_BYTES = { oneTask: 64 << 10, severalTasks: 4 << 10 };
const MOST_STREAMS = 100;

/** @typedef {{title: string, stream?: string, skipped: number, text: string, decoder: TextDecoder}} Part */

/** @type {WeakSet<Element>} The panes in which the reader has scrolled away from the end. */
const held = new WeakSet();

/** @param {string} text lines of JSON @returns {Part[]} */
function parse(text) {
  /** @type {Map<string, Part>} */
  const parts = new Map();
  for (const line of text.split('\n').filter(Boolean).map((line) => /** @type {LogLine} */ (JSON.parse(line)))) {
    if (line.type !== 'output' && line.type !== 'missing') continue;
    const stream = line.type === 'output' ? line.stream : undefined;
    const title = `${line.task} · attempt ${line.attempt} · ${stream ?? 'missing'}`;
    const part = parts.get(title) ?? { title, stream, skipped: line.type === 'output' ? line.offset : 0, text: '', decoder: new TextDecoder() };
    parts.set(title, part);
    if (line.type === 'missing') part.text += line.cause;
    // A piece that begins or ends within a character comes as bytes.
    else part.text += line.text ?? part.decoder.decode(Uint8Array.from(atob(line.base64 ?? ''), (c) => c.charCodeAt(0)), { stream: true });
  }
  return [...parts.values()].slice(-MOST_STREAMS).map((part) => ({ ...part, text: (part.text + part.decoder.decode()).replace(/\r\n?/g, '\n') }));
}

/** @param {Part[]} parts @returns {Content} */
function pane(parts) {
  if (parts.length === 0) return remark('Nothing has been written.');
  const onscroll = (/** @type {{target: Element}} */ { target }) =>
    target.scrollTop + target.clientHeight < target.scrollHeight - 4 ? held.add(target) : held.delete(target);
  const painted = (/** @type {Element} */ pane) => held.has(pane) || pane.scrollTo(0, pane.scrollHeight);
  return h('div.logs', { tabindex: 0, role: 'group', 'aria-label': 'Output', onscroll, painted }, parts.map(({ title, stream, skipped, text }) =>
    h('div', { key: title, 'data-stream': stream },
      h('h3', {}, title, skipped > 0 && ` · without the first ${bytes(skipped)}`), h('pre', {}, text))));
}

/** @param {Job} job @param {TaskPage} page */
export function logsCard(job, page) {
  const tasks = total(job.tasks);
  if (!page.may_control) return card('Logs', null, remark('Only the owner of the job and admins may read them.'));
  if (tasks > MOST_TASKS) return card('Logs', null, remark('Open a task in the timeline to see its output.'));
  const query = { all: tasks === 1, tail: tasks === 1 ? TAIL_BYTES.oneTask : TAIL_BYTES.severalTasks };
  const feed = watch(path`jobs/${job.target}/logs`, query, { parse, isLive: job.tasks.pending + job.tasks.running > 0 });
  return card('Logs', h('span.remark', {}, 'For all of it: ', h('code', {}, `ohm logs ${job.target}`)), loaded(feed, pane));
}
