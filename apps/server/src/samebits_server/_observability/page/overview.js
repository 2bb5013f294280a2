// All but the list: what this server is, its faults, its load, how full its cache is, and a request to copy.

const RATE_SECONDS = 5, CHART_SECONDS = 60, SHOWN_ADAPTERS = 8;
let samples = [];

function showGauge(id, figure, note) {
  update(find(`#${id} b`), figure);
  update(find(`#${id} small`), ...prose(note));
}

function showIfAny(selector, text) {
  find(selector).parentElement.hidden = !text;
  update(find(selector), text || "");
}

function showAbout({model, system_fingerprint, weight_updates, adapters, settings}) {
  const role = explain(ROLES, settings.role ?? "standalone");
  document.title = `${model} · samebits`;
  update(find("#model"), model);
  update(find("#role"), `${role.title}: ${role.why}`);
  update(find("#architecture"), settings.recurrent ? "Attention and recurrent layers" : "Attention only");
  update(find("#context"), counted(settings.context_limit, "token"));
  update(find("#fingerprint"), system_fingerprint);
  showIfAny("#updates", weight_updates && `${count(weight_updates)} since the start`);
  const names = Object.keys(adapters), others = names.length - SHOWN_ADAPTERS;
  showIfAny("#adapters", names.slice(-SHOWN_ADAPTERS).join(", ") + (others > 0 ? ` and ${count(others)} more` : ""));
}

function showAlerts({healthy, paused: enginePaused, store, settings}) {
  find("#paused").hidden = !enginePaused;
  find("#unhealthy").hidden = healthy;
  find("#store-alert").hidden = store.error === null;
  if (store.error === null) return;
  const effect = settings.role
    ? "Answers stay the same, but handoffs fail, and decode servers compute long prompts themselves."
    : "Answers stay the same, but what the store cannot keep or return is computed again.";
  update(find("#store-alert samp"), store.error);
  update(find("#store-alert .effect"), sentences(effect, checkStore(settings)));
}

function showLoad({running, waiting, preemptions, preempted_tokens: tokens, settings}) {
  showGauge("load", `${count(running)} running, ${count(waiting)} waiting`, sentences(
    `Each choice of a request is one. Requests share the slots of ${flag(settings, "max_running")}, by \`priority\`.`,
    preemptions && `To free a slot or KV pages for another, one has been preempted ${counted(preemptions, "time")},`
      + ` and ${counted(tokens, "token")} had to be computed again.`));
}

function showFirstToken(requests) {
  const waits = requests.map(request => request.first_token_seconds).filter(wait => wait !== null).sort((a, b) => a - b);
  if (!waits.length) return showGauge("first-token", "–", "The median wait until a reply begins.");
  const quantile = share => duration(waits[Math.ceil(share * waits.length) - 1]);
  showGauge("first-token", quantile(0.5),
    `The median wait of the last ${counted(waits.length, "request")}; 95% began within ${quantile(0.95)}.`);
}

function showRates({time, started_at, generated_tokens, computed_tokens}) {
  samples = samples.filter(old => old.started_at === started_at && old.time < time && old.time >= time - CHART_SECONDS);
  samples.push({time, started_at, generated_tokens, computed_tokens});
  for (const counter of ["generated_tokens", "computed_tokens"]) {
    const points = samples.slice(1).map((sample, before) => {
      const start = samples.find((old, index) => index === before || old.time >= sample.time - RATE_SECONDS);
      return [sample.time - time, (sample[counter] - start[counter]) / (sample.time - start.time)];
    });
    const peak = Math.max(1, ...points.map(([, rate]) => rate));
    update(find(`#${counter} b`), points.length ? `${count(points.at(-1)[1])} tokens/s` : "–");
    find(`#${counter} polyline`).setAttribute("points", points.map(([age, rate]) => [age, 1 - rate / peak]).join(" "));
  }
}

function showPool(id, {used, capacity}, unit, note, otherwise = "Off") {
  const measured = Boolean(capacity) && used !== null;
  find(`#${id} .bar`).hidden = !measured;
  find(`#${id} i`).style.width = `${measured ? 100 * used / capacity : 0}%`;
  showGauge(id, measured ? `${unit(used)} of ${unit(capacity)}` : otherwise, note);
}

function showPools({pools, settings}) {
  showPool("pages", pools.pages, count,
    `What attention layers keep, ${settings.page_tokens} tokens to a page, on the device. Set by ${flag(settings, "kv_tokens")}.`);
  find("#snapshots").hidden = !settings.recurrent;
  showPool("snapshots", pools.snapshots, count, !settings.prefix_cache ? "The prefix cache is off."
    : settings.snapshots ? "Saved states of the recurrent layers. A prompt can resume only at one. Set by `--snapshots`."
    : snapshotAdvice({settings}));
  showPool("host", pools.host, size, settings.host_cache
    ? "Keeps in host memory what the device evicts. Set by `--host-cache`."
    : ifAdded(settings, "--host-cache", "in host memory what the device evicts"));
}

function showStore({pools: {storage}, store, settings}) {
  const failing = store.error !== null;
  const note = {
    folder: "A folder that keeps the cache across restarts. Set by `--store-size`.",
    redis: `Redis keeps the cache across restarts. ${limitedByRedis(settings)
      ? "Its `maxmemory` limits it, or else its machine's memory." : "Set by `--store-size`."}`,
  }[settings.store] ?? ifAdded(settings, "--store", "the cache across restarts, in a folder or in Redis");
  const state = failing ? "Failing" : settings.store ? `${counted(store.writes.stored, "block")} written` : "Off";
  const backlog = failing && store.unwritten_blocks && `Waiting to be written: ${counted(store.unwritten_blocks, "block")}.`;
  showPool("storage", failing ? {} : storage, size, sentences(note, backlog), state);
  find("#storage b").classList.toggle("alarm", failing);

  const faults = Object.entries(store.writes).filter(([code, times]) => times && code !== "stored").map(([code, times]) => {
    const {title, advice} = explain(WRITES, code, {settings});
    return sentences(`${title}: ${counted(times, "time")} so far.`, store.lost_blocks && !failing && advice);
  });
  const lost = store.lost_blocks && `Lost: ${counted(store.lost_blocks, "block")} left memory without being written.`;
  find("#losses").hidden = !lost && !faults.length;
  find("#losses").classList.toggle("alarm", failing || store.lost_blocks > 0);
  update(find("#losses"), ...[lost, ...faults].filter(Boolean).map(line => element("p", {}, ...prose(line))));
}

function showReuse({totals: report, settings}) {
  const reused = total(report.reused), all = reused + total(report.recomputed), context = {settings, report};
  const handedOver = settings.role === "decode" && "What prefill servers computed counts as reused.";
  find("#reused").hidden = !all;
  if (!all) return;
  showGauge("reused", percent(reused, all),
    sentences(`${count(reused)} of ${count(all)}, in all requests that have ended since the start.`, handedOver));
  update(find("#reused .account"), ...drawAccount(context));
  update(find("#reused .content"), element("dl", {class: "explanation"}, ...drawExplanation(context)));
}

// The command names a variable, so that the key is never on the screen or in the clipboard.
function showExample({settings}, keyed) {
  const question = "Explain in two short sentences why the sky is blue by day, and why it turns red when the sun sets.";
  const [route, prompt] = settings.chat
    ? ["v1/chat/completions", `"messages": [{"role": "user", "content":\n    "${question}"}]`]
    : ["v1/completions", `"prompt":\n    "${question}"`];
  const lines = [
    `curl '${new URL(route, location).href.replaceAll("'", "%27")}'`,
    keyed && `-H "Authorization: Bearer $SAMEBITS_API_KEY"`,
    `-H 'Content-Type: application/json'`,
    `-d '{"max_tokens": 60, "seed": 1, ${prompt}}'`,
  ];
  const reuses = settings.prefix_cache && (settings.snapshots > 0 || !settings.recurrent);
  update(find("#try pre code"), lines.filter(Boolean).join(" \\\n  "));
  update(find("#try p"), ...prose(sentences(
    reuses ? "Run this twice. The second run reuses the first one's work, and gives the same reply." : "Run this in a terminal.",
    keyed && "Set `SAMEBITS_API_KEY` first.",
    settings.role === "prefill" && "Real clients should call a decode server.")));
}

function showOverview(activity, keyed) {
  for (const show of [showAbout, showAlerts, showLoad, showRates, showPools, showStore, showReuse]) show(activity);
  showFirstToken(activity.requests);
  showExample(activity, keyed);
}

// Browsers offer navigator.clipboard only on HTTPS and localhost, and this page is often reached by neither.
find("#try button").addEventListener("click", () => {
  getSelection().selectAllChildren(find("#try pre"));
  const copied = document.execCommand("copy"), notice = find("#try [role=status]");
  if (copied) getSelection().removeAllRanges();
  notice.textContent = copied ? "Copied" : "Selected: now copy it with the keyboard";
  setTimeout(() => notice.replaceChildren(), 5000);
});
