// The frame around the views: signing in, the tabs, and whether the server is there.

/** @import {Content} from './dom.js' */
/** @import {Caller, Cell, Scene} from './types.js' */
import { actionOverlays } from './actions.js';
import { Away, signIn, signInFault, signOut, token } from './api.js';
import { cellView } from './cell.js';
import { h, mount, plain, repaint } from './dom.js';
import { refreshAll, watch, watching } from './feeds.js';
import { clock, setClock } from './format.js';
import { jobView } from './job.js';
import { jobsView } from './jobs.js';
import { queuesView } from './queues.js';
import { route } from './route.js';
import { schedulersView } from './schedulers.js';
import { loaded } from './widgets.js';

/** @type {{section: string, title: string, view: (scene: Scene) => Content}[]} */
const TABS = [
  { section: '', title: 'Cell', view: cellView },
  { section: 'queues', title: 'Queues', view: queuesView },
  { section: 'schedulers', title: 'Schedulers', view: schedulersView },
  { section: 'jobs', title: 'Jobs', view: (scene) => (scene.subject ? jobView(scene) : jobsView(scene)) },
];

let isSigningIn = false;
/** The section and subject that were last shown. @type {string | undefined} */
let shownPlace;

const logo = () => h('img', { src: 'web/icon.svg', alt: '', width: 26, height: 26 });

/** @param {string} title @param {Content[]} body */
const notice = (title, ...body) => h('section.card.notice', { key: title }, logo(), h('h1', {}, title), body);

const signInView = () =>
  h('main', { key: 'sign in' }, notice('Sign in to ohm',
    signInFault && h('p.fault', { role: 'alert' }, signInFault),
    h('p', {}, 'Run ', h('code', {}, 'ohm ui'), ' in a terminal, and open the link that it prints.')));

/** What a replica shows that has no cell to show. @param {Cell} cell */
function replicaNotice({ kubernetes }) {
  if (kubernetes === 'standby') {
    return notice('This replica is a standby', h('p', {}, 'Another one holds the lease and schedules. Open the page there, or stay until this one leads.'));
  }
  return kubernetes === 'loading' && notice('This replica is reading the cluster', h('p', {}, 'It leads, and will show the cell in a moment.'));
}

/** A new view starts at its top, for the keyboard too. @param {HTMLElement} main */
function arrive(main) {
  const { section, subject } = route();
  const place = `${section}/${subject}`;
  if (shownPlace !== undefined && shownPlace !== place) {
    scrollTo(0, 0);
    if (document.activeElement === document.body) main.focus({ preventScroll: true });
  }
  shownPlace = place;
}

function frame() {
  if (isSigningIn) return null;
  if (!token()) return signInView();
  const { section, subject, query } = route();
  const tab = TABS.find((tab) => tab.section === section) ?? TABS[0];
  /** @type {{data?: Cell, error?: Error, received: number}} */
  const cell = watch('cell');
  /** @type {{data?: Caller, error?: Error}} */
  const caller = watch('whoami', {}, { isLive: false });
  const isAway = cell.error instanceof Away;
  if (cell.data) setClock(cell.data.now, cell.received);
  document.title = plain(`${subject || tab.title} · ohm`);
  const body = loaded(cell, (cell) => loaded(caller, (caller) => replicaNotice(cell) || tab.view({ cell, caller, subject, query })));
  return [
    h('header.bar', {},
      h('span.brand', { title: cell.data && `Version ${cell.data.version}` }, logo(), 'ohm', cell.data?.kubernetes && h('small', {}, 'on Kubernetes')),
      h('nav', { 'aria-label': 'Views' }, TABS.map((own) => h('a', { href: `#/${own.section}`, 'aria-current': own === tab && 'page' }, own.title))),
      h('span.badge', { 'data-state': isAway ? 'lost' : 'ready' }, isAway ? 'away' : 'live'),
      caller.data && h('span.caller', { key: 'caller' }, caller.data.name, ' ', h('small', {}, caller.data.role)),
      h('button', { onclick: () => signOut().catch(() => {}) }, 'Sign out')),
    h('div.away', { key: 'away', role: 'alert' },
      isAway && h('p', {}, 'The server is away. ', cell.data && `This is the cell as it was at ${clock(cell.received)}. `, 'The page will go on when it is back.')),
    h('main', { key: `${section}/${subject}`, class: isAway && 'stale', tabindex: -1, painted: arrive }, body),
    actionOverlays(),
  ];
}

async function followAddress() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get('ticket');
  if (ticket) {
    history.replaceState(null, '', '#/');
    isSigningIn = true;
    await signIn(ticket);
    isSigningIn = false;
    refreshAll();
  }
  repaint();
}

addEventListener('hashchange', followAddress);
// Another tab has signed in or out.
addEventListener('storage', () => {
  refreshAll();
  repaint();
});
addEventListener('resize', repaint);
matchMedia('(prefers-color-scheme: dark)').addEventListener('change', repaint);
followAddress();
mount(() => watching(frame));
