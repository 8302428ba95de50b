// Documents that are kept up to date for as long as the page shows them, and the tab is visible.

import { Away, call } from './api.js';
import { repaint } from './dom.js';

const SHORTEST_PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 60_000;
/** After an answer that took a time t, the next call waits this many t, so a busy server is asked less. */
const PAUSE_RATIO = 30;

/** @template T */
class Feed {
  /** @type {T | undefined} */
  data;
  /** @type {Error | undefined} */
  error;
  /** When the data came, by the browser's clock. */
  received = 0;
  address = '';
  isLive = true;
  isShown = true;
  #timer = 0;
  #calls = 0;

  /** @param {(text: string) => T} parse */
  constructor(parse) {
    this.parse = parse;
  }

  /** An answer that is on its way is ignored. */
  rest() {
    clearTimeout(this.#timer);
    this.#calls += 1;
  }

  async refresh() {
    this.rest();
    if (document.hidden) return;
    const [own, began] = [this.#calls, performance.now()];
    const answer = await call('GET', this.address).then(this.parse).catch((/** @type {Error} */ error) => error);
    if (own !== this.#calls) return;
    const isAway = answer instanceof Away;
    if (answer instanceof Error) [this.data, this.error] = [isAway ? this.data : undefined, answer];
    else [this.data, this.error, this.received] = [answer, undefined, Date.now()];
    const earned = isAway ? 0 : Math.min(PAUSE_RATIO * (performance.now() - began), LONGEST_PAUSE_MS);
    if (this.isLive || isAway) this.#timer = setTimeout(() => this.refresh(), Math.max(earned, SHORTEST_PAUSE_MS));
    repaint();
  }
}

/** By path. When only the query changes, the old document shows until the new one has come. @type {Map<string, Feed<any>>} */
const feeds = new Map();

/**
 * @template T
 * @param {string} path below `/v1`
 * @param {Record<string, string | number | boolean | null>} [query] without what is null or empty
 * @param {{parse?: (text: string) => T, isLive?: boolean}} [options] one that stops being live is read a last time
 * @returns {{data?: T, error?: Error, received: number}}
 */
export function watch(path, query = {}, { parse = JSON.parse, isLive = true } = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== '');
  const search = new URLSearchParams(given.map(([key, value]) => [key, String(value)]));
  const address = given.length ? `${path}?${search}` : path;
  const feed = feeds.get(path) ?? new Feed(parse);
  const hasChanged = feed.address !== address || feed.isLive !== isLive;
  feeds.set(path, Object.assign(feed, { address, isLive, isShown: true }));
  if (hasChanged) feed.refresh();
  return feed;
}

/** Draws a view, and drops the feeds that it no longer watches. @template T @param {() => T} view */
export function watching(view) {
  feeds.forEach((feed) => (feed.isShown = false));
  const drawn = view();
  for (const [path, feed] of feeds) {
    if (feed.isShown) continue;
    feed.rest();
    feeds.delete(path);
  }
  return drawn;
}

export const refreshAll = () => feeds.forEach((feed) => feed.refresh());

document.addEventListener('visibilitychange', refreshAll);
