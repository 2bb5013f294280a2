// Draws a cache report: as a bar with a legend, and as a list that gives each part's reason and advice.
// A `context` is {settings, report, route}. The totals of all requests are drawn as a report too.

// Outcomes that need no one's attention. Any other is named on its row in red.
const ORDINARY = ["hit", "no_store", "not_asked", "below_threshold", "cold", "no_snapshot", "complete"];

// The parts of a prompt, in their order along it. Unknown codes come first.
function partsOf(context) {
  const parts = (table, counts) => Object.entries(counts)
    .filter(([, tokens]) => tokens)
    .sort(([a], [b]) => Object.keys(table).indexOf(a) - Object.keys(table).indexOf(b))
    .map(([code, tokens]) => ({...explain(table, code, context), tokens}));
  return {reused: parts(TIERS, context.report.reused), computed: parts(REASONS, context.report.recomputed)};
}

// What else happened to the prompt. Those that are `notable` are named on the closed row.
function eventsOf(context) {
  const {settings, report: {divergence, prefetch, handoff, images, encoded_images: encoded}} = context, events = [];
  if (divergence) {
    const words = explain(DIVERGENCES, divergence.cause, context);
    const place = divergence.field ? `, in \`${divergence.field}\`` : "";
    const where = `This chat stops repeating its last turn at token ${count(divergence.position)}${place}.`;
    events.push({...words, label: "Prefix broke", why: sentences(where, words.why), notable: true});
  }
  if (images) {
    const title = `${counted(images, "image")}, ${count(encoded)} encoded`;
    const why = "The vision tower runs only for an image that is past the reused prefix and was not encoded before.";
    events.push({label: "Images", title, why, notable: true});
  }
  const outcome = (label, table, code) => ({...explain(table, code, context), label, fault: !ORDINARY.includes(code)});
  if (prefetch && settings.store) events.push(outcome("Store search", PREFETCHES, prefetch));
  if (handoff) events.push({...outcome("Handoff", HANDOFFS, handoff), notable: handoff === "complete"});
  return events;
}

function drawAccount(context) {
  const {reused, computed} = partsOf(context);
  const segments = [...reused, ...computed].map(({code, title, tokens}) => {
    const segment = element("i", {"data-kind": code, title: `${title}: ${counted(tokens, "token")}`});
    segment.style.flexGrow = tokens;
    return segment;
  });
  const terms = [...reused, ...computed].map(({code, title, tokens}) =>
    element("span", {"data-kind": code}, `${title} `, element("span", {class: "tokens"}, count(tokens))));
  const tags = eventsOf(context)
    .filter(({fault, notable, title}) => (fault || notable) && !computed.some(part => part.title === title))
    .map(({fault, title}) => element("span", {class: "tag", "data-tone": fault ? "bad" : "quiet"}, title));
  return [element("span", {class: "bar"}, ...segments), element("span", {class: "terms"}, ...terms, ...tags)];
}

// One entry of an explanation. `code` is its name in replies, logs and metrics.
function drawEntry(label, {code, title, why, advice}, attributes) {
  return element("div", {class: "entry", ...attributes},
    element("dt", {}, label),
    element("dd", {},
      element("strong", {}, title), " ",
      code && code !== title && element("code", {class: "name"}, code),
      why && element("p", {}, ...prose(why)),
      advice && element("p", {class: "advice"}, ...prose(advice))));
}

function drawExplanation(context) {
  const {reused, computed} = partsOf(context);
  const given = new Set();
  const draw = (label, words, attributes) => {
    const advice = !given.has(words.advice) && words.advice;  // One fault can explain several entries.
    given.add(words.advice);
    return drawEntry(label, {...words, advice}, attributes);
  };
  const part = verb => words => draw(`${count(words.tokens)} ${verb}`, words, {"data-kind": words.code});
  const event = words => draw(words.label, words, words.fault ? {"data-tone": "bad"} : {});
  return [...reused.map(part("reused")), ...computed.map(part("computed")), ...eventsOf(context).map(event)];
}
