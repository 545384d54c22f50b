// Asks the broker that served this page. The token goes in a header, never in a URL or a cookie.

const TOKEN_KEY = "newsreel-token";
const TIMEOUT_MS = 15_000;
const PATIENCE_MS = 1000;
// The one that all in memory came from.
let cluster;

/** `status` is that of HTTP, or 0 if the broker did not answer. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN_KEY));

// What a header cannot hold is no part of a token: mostly line breaks from a terminal.
export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token.replace(/[^!-~]/g, ""));

export async function ask(page, parameters, signal) {
  const given = Object.entries(parameters).filter(([, value]) => value != null);
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` } : {};
  let response, body;
  try {
    response = await fetch(`~console/api/${page}?${new URLSearchParams(given)}`, {
      headers,
      signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
    });
    body = await response.text();
  } catch {
    throw new ApiError(0, "The broker does not answer.");
  }
  if (!response.ok) throw new ApiError(response.status, body.trim().slice(0, 1000));
  cluster ??= response.headers.get("X-Cluster");
  if (cluster !== response.headers.get("X-Cluster")) {
    location.reload();
    throw new ApiError(410, "The broker has started again, on other data.");
  }
  return JSON.parse(body);
}

/** Data that a page can do without for a moment, since it depends on etcd or the stores. */
export class Aside {
  data = null;
  problem = "";
  #asking = null;

  constructor(...request) {
    this.request = request;
  }

  /** If the answer is late, it shows at the next refresh. */
  update() {
    this.#asking ??= ask(...this.request)
      .then((data) => ({ data, problem: "" }), ({ message }) => ({ data: null, problem: message }))
      .then((outcome) => Object.assign(this, outcome))
      .finally(() => (this.#asking = null));
    return Promise.race([this.#asking, new Promise((resolve) => setTimeout(resolve, PATIENCE_MS))]);
  }
}

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (each) => each.charCodeAt(0));
