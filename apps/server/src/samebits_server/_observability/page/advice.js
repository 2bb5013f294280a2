// Advice that several explanations share. It is made from the server's settings, so it gives a flag's present value,
// and never suggests what the server already has or its model cannot use.

const BYTE_FLAGS = ["host_cache", "store_size", "staging"];

// Such as "`--snapshots` (now 16)".
function flag(settings, name) {
  const value = settings[name], shown = BYTE_FLAGS.includes(name) ? size : number => number.toLocaleString("en");
  return `\`--${name.replaceAll("_", "-")}\`${value === null ? "" : ` (now ${shown(value)})`}`;
}

const either = options => new Intl.ListFormat("en", {type: "disjunction"}).format(options.filter(Boolean));

const ifAdded = (settings, name, what) =>
  settings.prefix_cache ? `\`${name}\` would keep ${what}.` : "The prefix cache is off.";

const limitedByRedis = settings => settings.store === "redis" && settings.store_size === null;

const enlargeStore = settings =>
  limitedByRedis(settings) ? "raise `maxmemory` in Redis" : `raise ${flag(settings, "store_size")}`;

const checkStore = settings => settings.store === "redis"
  ? "Check that Redis is running, can be reached and has memory to spare."
  : "Check that the store's folder exists, can be written and has free space.";

// How to keep in some tier what has been evicted from the device. `first` enlarges the pool that it left.
function keepMore({settings, report}, first) {
  const host = settings.host_cache ? `raise ${flag(settings, "host_cache")}` : "add `--host-cache`";
  const store = {
    no_store: "add `--store`",
    cold: enlargeStore(settings),
    no_snapshot: enlargeStore(settings),
    below_threshold: `lower ${flag(settings, "prefetch_threshold")} so that the store is searched`,
  }[settings.store ? report.prefetch ?? "cold" : "no_store"];
  return `To keep more, ${either([first, host, store])}.`;
}

function snapshotAdvice(context) {
  const {settings, route} = context;
  if (!settings.recurrent) return "";
  if (!settings.snapshots) return `Raise ${flag(settings, "snapshots")}: without any, this model can reuse nothing.`;
  const rendersItsOwnChats = route === "/v1/completions" && settings.fork_token === null;
  return sentences(
    "Once is normal where a prompt branches off: a snapshot is then saved there.",
    `If it recurs, snapshots are being evicted: raise ${flag(settings, "snapshots")}.`,
    rendersItsOwnChats && "If these prompts are chats, set `--fork-token` to the token that opens a turn.",
  );
}

function contextAdvice({settings}) {
  const {context_limit: limit, kv_tokens: pool, max_model_len: chosen} = settings;
  const limiting = [limit === chosen && flag(settings, "max_model_len"), limit === pool && flag(settings, "kv_tokens")];
  const raise = limiting.filter(Boolean).join(" and ");
  return raise ? `Shorten the prompt, or raise ${raise}.` : "Shorten the prompt: this is the model's own limit.";
}
