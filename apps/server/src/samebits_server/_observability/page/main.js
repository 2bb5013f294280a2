// Polls the server, asks for its API key, and says when it cannot be reached.
//
// The server logs every request that lacks the key. So while the key form is up, the page polls /health, which is open,
// and tries /activity again only with a new key or after an outage, since the server may have come back without a key.

const POLL_SECONDS = 1, TIMEOUT_SECONDS = 10;
const form = find("#key-form"), keyField = find("#key");
let locked = false, offlineSince = null, shownOnce = false;
let wake = () => {};

function showStatus(text, tone) {
  if (find("#status").textContent !== text) find("#status").textContent = text;
  find("#status").dataset.tone = tone;
}

function showOffline(problem) {
  offlineSince = problem ? offlineSince ?? Date.now() / 1000 : null;
  find("#offline").hidden = !problem;
  find("main").classList.toggle("stale", Boolean(problem));
  if (!problem) return;
  showStatus("Offline", "bad");
  update(find("#offline"), sentences(
    `${problem} since ${clock(offlineSince)}.`,
    !find("main").hidden && "The figures below are from before then.",
    "This page keeps trying."));
}

function showActivity(activity, keyed) {
  const fault = !activity.healthy ? "Unhealthy" : activity.store.error !== null && "Store failing";
  showStatus(fault || (activity.paused ? "Paused" : "Live"), fault ? "bad" : activity.paused ? "quiet" : "good");
  form.hidden = true;
  form.reset();
  find("main").hidden = false;
  if (!shownOnce) find("#try").open = !activity.requests.length;
  shownOnce = true;
  showOverview(activity, keyed);
  showRequests(activity);
}

function askForKey(rejected) {
  sessionStorage.removeItem("key");
  locked = true;
  if (!form.hidden && !rejected) return;  // Someone may be typing.
  find("main").hidden = true;
  form.hidden = false;
  find("#key-error").textContent = rejected ? "The server did not accept that key." : "";
  keyField.setAttribute("aria-invalid", rejected);
  keyField.focus();
  keyField.select();
}

// Returns the status and the body, or what went wrong.
async function ask(path, key) {
  // A header's value is given as one character for each byte.
  const headers = key === null ? {} : {authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`};
  try {
    const response = await fetch(path, {headers, cache: "no-store", signal: AbortSignal.timeout(1000 * TIMEOUT_SECONDS)});
    const {status} = response, expected = [200, path === "health" ? 503 : 401].includes(status);
    if (!expected) return {problem: `The server, or a proxy before it, has answered with status ${status}`};
    return {status, body: status === 200 && await response.json()};
  } catch {
    return {problem: "The server has not answered"};
  }
}

async function poll() {
  const key = sessionStorage.getItem("key"), path = locked && offlineSince === null ? "health" : "activity";
  const {problem, status, body} = await ask(path, key);
  if (key !== sessionStorage.getItem("key")) return;  // A key was entered meanwhile.
  keepingPlace(() => {
    showOffline(problem);
    if (problem) return;
    if (path === "activity" && status === 200) {
      locked = false;
      return showActivity(body, key !== null);
    }
    if (status === 401) askForKey(key !== null);
    showStatus(status === 503 ? "Unhealthy" : "Key needed", status === 503 ? "bad" : "quiet");
  });
}

form.addEventListener("submit", event => {
  event.preventDefault();
  sessionStorage.setItem("key", keyField.value.trim());
  find("#key-error").textContent = "";
  locked = false;
  wake();
});

for (;;) {
  await poll().catch(reportError);
  await new Promise(resolve => {
    wake = resolve;
    setTimeout(resolve, 1000 * POLL_SECONDS);
  });
}
