// Buttons that change the cell, the question that comes first, and the word on how it went.

import { Away, call } from './api.js';
import { h, repaint } from './dom.js';
import { refreshAll } from './feeds.js';

/**
 * @typedef {object} Action
 * @property {string} verb
 * @property {string} object what it is done to
 * @property {string} path below `/v1`
 * @property {string} done
 * @property {string} [warning] with one, the user is asked first
 * @property {string} [force] what the call does besides with `force=true`
 */
/** @typedef {{text: string, isFault: boolean}} Outcome */

const OUTCOME_SHOWN_MS = 8000;

/** @type {Action | undefined} */
let asked;
/** @type {Outcome | undefined} */
let outcome;
let outcomeTimer = 0;

/** @param {Action | undefined} action */
function ask(action) {
  asked = action;
  repaint();
}

/** @param {Outcome | undefined} word */
function tell(word) {
  outcome = word;
  clearTimeout(outcomeTimer);
  if (word) outcomeTimer = setTimeout(() => tell(undefined), OUTCOME_SHOWN_MS);
  repaint();
}

/** @param {Action} action @param {boolean} isForced */
async function perform({ verb, object, path, done }, isForced) {
  try {
    await call('POST', isForced ? `${path}?force=true` : path);
    tell({ text: done, isFault: false });
  } catch (error) {
    const lead = error instanceof Away ? 'It is not known whether ohm could' : 'Could not';
    tell({ text: `${lead} ${verb.toLowerCase()} ${object}: ${/** @type {Error} */ (error).message}.`, isFault: true });
  }
  refreshAll();
}

/** @param {Action} action */
export function actionButton(action) {
  const onclick = () => (action.warning ? ask(action) : perform(action, false));
  return h('button', { key: action.verb, class: action.warning && 'danger', onclick }, action.verb);
}

/** @param {Action} action */
function question(action) {
  const onclose = (/** @type {{target: HTMLDialogElement}} */ { target }) => {
    if (target.returnValue === 'yes') perform(action, Boolean(target.querySelector('input')?.checked));
    ask(undefined);
  };
  const painted = (/** @type {HTMLDialogElement} */ dialog) => dialog.open || dialog.returnValue || dialog.showModal();
  const answer = (/** @type {string} */ value) => (/** @type {{target: Element}} */ { target }) => target.closest('dialog')?.close(value);
  return h('dialog', { key: action.path, 'aria-labelledby': 'question', onclose, oncancel: answer('no'), painted },
    h('h2', { id: 'question' }, `${action.verb} ${action.object}?`),
    h('p', {}, action.warning),
    action.force && h('label', {}, h('input', { type: 'checkbox' }), action.force),
    h('div.controls', {},
      h('button', { autofocus: true, onclick: answer('no') }, 'Go back'),
      h('button.danger.filled', { onclick: answer('yes') }, `${action.verb} ${action.object}`)));
}

export const actionOverlays = () => [
  h('div.outcome', { key: 'outcome', role: 'status' }, outcome && h('p', { class: outcome.isFault && 'fault' }, outcome.text)),
  asked && question(asked),
];
