// What is shown is all in the address, as `#/section/subject?query`, so that any view can be linked to.

export function route() {
  const { pathname, searchParams } = new URL(`ohm:/${location.hash.replace(/^#\/*/, '')}`);
  const [, section, ...subject] = pathname.split('/');
  return { section, subject: decoded(subject.join('/')), query: searchParams };
}

/** @param {string} text */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** The present address with some of its query changed. @param {Record<string, string | number | null>} changes */
export function amended(changes) {
  const { query } = route();
  for (const [key, value] of Object.entries(changes)) {
    if (value) query.set(key, String(value));
    else query.delete(key);
  }
  return (location.hash.split('?')[0] || '#/') + (query.size ? `?${query}` : '');
}

/** Goes there, and leaves no step for the back button. @param {Record<string, string | number | null>} changes */
export const amend = (changes) => location.replace(amended(changes));

/** @param {string | number} target */
export const jobAddress = (target) => `#/jobs/${encodeURIComponent(target)}`;

/** @param {string} name */
export const nodeAddress = (name) => `#/?${new URLSearchParams({ node: name })}`;

/** @param {string} name */
export const queueAddress = (name) => `#/jobs?${new URLSearchParams({ queue: name })}`;
