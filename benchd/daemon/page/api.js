// Requests to the daemon.

// With this, the daemon refuses a wrong password at once, and the browser opens no dialog.
const HEADERS = { "X-Requested-With": "fetch" };

export class ApiError extends Error {
  // `status` is the HTTP status, or 0 if there was no answer.
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isRefusal() {
    return this.status === 401 || this.status === 403;
  }
}

export async function getJson(path, parameters, timeoutSeconds) {
  // Not relative to the document's URL, since `fetch` rejects one with a password in it.
  const url = new URL(path, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  let response;
  try {
    response = await fetch(url, { headers: HEADERS, signal: AbortSignal.timeout(timeoutSeconds * 1000) });
  } catch (error) {
    throw new ApiError(0, error.name === "TimeoutError" ? `no answer in ${timeoutSeconds} s` : "the connection failed");
  }
  const content = await response.json().catch(() => null);
  if (!response.ok) throw new ApiError(response.status, content?.error ?? `HTTP ${response.status}`);
  if (!content?.v) throw new ApiError(response.status, "the answer was cut short, or is not from benchd");
  return content;
}
