// The list of requests and refusals. A row is made once and never moved, so it keeps its selection, its focus and its
// open state. A row that is in use stays in its place on the screen, and stays listed after the server has forgotten it.

const MOST_ROWS = 1000;  // With the whole page selected, every row is in use.
const list = find("#requests ol");
const rows = new Map();  // By the server's start and the record's serial number, which begins again after a restart.
let paused = false;
let drift = 0;  // A page scrolls by whole pixels, and the fractions left over would add up.

function drawCause(cause, context) {
  const words = explain(CAUSES, cause.kind, context);
  const detail = [cause.field, cause.detail].filter(Boolean).join(": ");
  const label = cause.status ? `Status ${cause.status}` : "Failure";
  return {
    line: element("span", {class: "cause"}, element("strong", {}, words.title), detail && element("span", {}, detail)),
    entry: drawEntry(label, {...words, code: null}, {"data-tone": "bad"}),
  };
}

function drawRow(record, middle, end, entries) {
  const row = element("details", {},
    element("summary", {},
      element("span", {class: "when"}, element("span", {class: "route"}, record.route ?? "Unknown path"), element("small", {})),
      element("span", {class: "account"}, ...middle),
      element("span", {class: "result"}, ...end)));
  row.append(element("dl", {class: "explanation"}, ...entries));
  return element("li", {}, row);
}

function drawFacts(request) {
  const {id, prompts, choices, priority, first_token_seconds: wait} = request;
  const facts = sentences(
    request.outcome === "cancelled" && "The client left before the end, so the work was stopped.",
    request.outcome === "interrupted" && "A trainer aborted it, or changed the weights, so it ended with what it had.",
    request.restarts && `The weights changed under it, so it began again ${counted(request.restarts, "time")}.`,
    request.route === "/handoff" ? "It was a prompt from a decode server, which writes the reply."
      : `It produced ${counted(request.output_tokens, "token")}.`,
    wait !== null && `Its reply began after ${duration(wait)}.`,
    choices > 1 && `It had ${counted(prompts, "prompt")} and ${choices} choices; each prompt counts once here.`,
    priority && `Its \`priority\` was ${priority}; lower numbers go first.`,
    request.fingerprint && `Its fingerprint was \`${request.fingerprint}\`.`,
  );
  return element("div", {class: "entry"},
    element("dt", {}, "Request"),
    element("dd", {}, id && element("code", {class: "id"}, id), element("p", {}, ...prose(facts))));
}

function drawRequest(request, settings) {
  const {cache_report: report, route, outcome} = request, context = {settings, report, route};
  const cause = request.cause && drawCause(request.cause, context);
  const reused = report && total(report.reused), prompt = report && reused + total(report.recomputed);
  const unread = !cause && element("small", {}, "It ended before its prompt had been read.");
  const ending = outcome !== "completed" && element("span", {class: "tag", "data-tone": cause ? "bad" : "quiet"}, outcome);
  const sizes = [report && `${count(prompt)} in`, route !== "/handoff" && `${count(request.output_tokens)} out`];
  return drawRow(request,
    [cause?.line, ...(report ? drawAccount(context) : [unread])],
    [ending || element("span", {}, report && `${percent(reused, prompt)} reused`), element("small", {}, sizes.filter(Boolean).join(", "))],
    [cause?.entry, ...(report ? drawExplanation(context) : []), drawFacts(request)]);
}

function drawRefusal(refusal, settings) {
  const {line, entry} = drawCause(refusal.cause, {settings, route: refusal.route});
  const tag = element("span", {class: "tag", "data-tone": "bad"}, refusal.cause.status === 500 ? "failed" : "refused");
  return drawRow(refusal, [line], [tag, element("small", {class: "times"})], [entry]);
}

const isInUse = row => isSelected(row) || row.matches(":focus-within, :has([open])");

// The first row on the screen that someone is reading. A click leaves the focus on a row, so that does not count.
function rowBeingRead() {
  return [...list.children].find(row => {
    const {top, bottom} = row.getBoundingClientRect();
    return bottom > 0 && top < innerHeight && (isSelected(row) || row.matches(":has([open], :focus-visible)"));
  });
}

// Runs `change`, and then scrolls so that the row being read is where it was.
function keepingPlace(change) {
  const row = rowBeingRead(), before = row?.getBoundingClientRect().top;
  change();
  const {style} = document.documentElement;
  style.minHeight = "";
  if (!row) return;
  const wanted = before - drift, distance = Math.round(row.getBoundingClientRect().top - wanted);
  style.minHeight = `${scrollY + distance + innerHeight}px`;  // The rows below may have gone, and left no room to scroll.
  scrollBy(0, distance);
  drift = (row.getBoundingClientRect().top - wanted) % 1;
}

function showTurnedAway({turned_away: counts, settings}) {
  const lines = Object.entries(counts).map(([kind, times]) => {
    const {title, advice} = explain(CAUSES, kind, {settings});
    return element("p", {}, element("strong", {}, `${title}: ${counted(times, "request")} turned away so far. `), ...prose(advice));
  });
  find("#turned-away").hidden = !lines.length;
  update(find("#turned-away"), ...lines);
}

function showRequests(activity) {
  if (paused) return;
  showTurnedAway(activity);
  const listed = new Set();
  for (const record of [...activity.requests, ...activity.refusals].sort((a, b) => a.serial - b.serial)) {
    const key = `${activity.started_at} ${record.serial}`, refused = "count" in record;
    if (!rows.has(key)) {
      rows.set(key, (refused ? drawRefusal : drawRequest)(record, activity.settings));
      list.prepend(rows.get(key));
    }
    const row = rows.get(key);
    update(row.querySelector(".when small"), clock(record.ended_at), !refused && `, took ${duration(record.seconds)}`);
    if (refused) update(row.querySelector(".times"), `${record.cause.status}${record.count > 1 ? `, ${count(record.count)} times` : ""}`);
    listed.add(key);
  }
  for (const [key, row] of rows) {
    if (listed.has(key) || (isInUse(row) && rows.size <= MOST_ROWS)) continue;
    row.remove();
    rows.delete(key);
  }
  find("#idle").hidden = rows.size > 0;
}

find("#pause").addEventListener("click", ({target}) => {
  paused = !paused;
  target.textContent = paused ? "Resume list" : "Pause list";
  target.classList.toggle("primary", paused);
});

// Dragging across a row to select its text ends with a click, which should not open or close it.
list.addEventListener("click", event => {
  const summary = event.target.closest("summary");
  if (summary && event.detail && isSelected(summary)) event.preventDefault();
});
