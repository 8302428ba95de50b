// Calls to the server, and the session that they are made in.

import { repaint } from './dom.js';

const TOKEN_KEY = 'ohm-token';
const ANSWER_TIMEOUT_MS = 15_000;
/** What a stopping server says, or a proxy in front of one that has gone. */
const AWAY_STATUSES = [502, 503, 504];

/** The server did not answer, so the call may work later. */
export class Away extends Error {
  constructor() {
    super('the server does not answer');
  }
}

/** Why there is no session, if it did not just end by choice. */
export let signInFault = '';

export const token = () => localStorage.getItem(TOKEN_KEY);

/** A path below `/v1`, with each inserted part escaped. @param {TemplateStringsArray} text @param {string[]} parts */
export const path = (text, ...parts) => String.raw(text, ...parts.map(encodeURIComponent));

/**
 * @param {string} method
 * @param {string} address below `/v1`
 * @param {object} [body]
 * @returns {Promise<string>}
 */
export async function call(method, address, body) {
  const used = token();
  let response, text;
  try {
    response = await fetch(`v1/${address}`, {
      method,
      headers: used ? { authorization: `Bearer ${used}` } : {},
      body: JSON.stringify(body),
      cache: 'no-store',
      signal: AbortSignal.timeout(ANSWER_TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw new Away();
  }
  if (response.ok) return text;
  if (AWAY_STATUSES.includes(response.status)) throw new Away();
  const isProblem = response.headers.get('content-type') === 'application/problem+json';
  const cause = isProblem ? JSON.parse(text).detail : `the server answered ${response.status}`;
  // A used link says nothing about the session that is already there.
  if (response.status === 401 && !body && used === token()) forgetSession(`Your session has ended: ${cause}.`);
  throw new Error(cause);
}

/** @param {string} fault */
function forgetSession(fault) {
  localStorage.removeItem(TOKEN_KEY);
  signInFault = fault;
  repaint();
}

/** @param {string} ticket from the link that `ohm ui` prints */
export async function signIn(ticket) {
  try {
    localStorage.setItem(TOKEN_KEY, JSON.parse(await call('POST', 'sessions', { ticket })).token);
  } catch (error) {
    signInFault = `That link did not sign you in: ${/** @type {Error} */ (error).message}.`;
  }
}

export async function signOut() {
  try {
    await call('DELETE', 'sessions');
  } finally {
    forgetSession('');
  }
}
