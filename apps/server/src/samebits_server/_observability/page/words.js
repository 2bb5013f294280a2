// Plain words for every code that the server reports. An entry has a `title`, and may have `why` and `advice`.
// The last two may be functions of {settings, report, route}. Backticks mark flags and fields.

const SAME_STORE = "Give the prefill and decode servers the same `--store`, large enough for all prompts in flight.";

const TIERS = {
  device: {title: "In device memory", why: "An earlier prompt began with the same tokens, and they were still cached."},
  host: {
    title: "From the host cache",
    why: "They had been evicted from the device, and were copied back from host memory.",
  },
  storage: {
    title: "From the store",
    why: ({settings, report}) => report.handoff === "complete"
      ? "A prefill server computed them, or had before, and they were read from the shared store."
      : `They were read from the store, which outlives restarts${
        settings.role === "decode" ? " and brings what prefill servers compute" : ""}.`,
  },
};

// Why tokens that a lower tier had were not restored. These are both reasons and outcomes of a prefetch.
const RESTORE_FAULTS = {
  corrupt: {
    title: "Damaged in the store",
    why: "A block failed its checksum, and has been deleted.",
    advice: ({settings}) => `If it recurs, check ${settings.store === "redis" ? "what else writes to Redis" : "the disk"}.`,
  },
  vanished: {
    title: "Gone before the read",
    why: "A block was evicted between the search and the read.",
    advice: ({settings}) => `If it recurs, ${settings.store ? enlargeStore(settings) : `raise ${flag(settings, "host_cache")}`}.`,
  },
  timeout: {
    title: "Store too slow",
    why: "The store did not answer in time, so the request went on without it.",
    advice: ({settings}) => `Check the store's load, or raise ${flag(settings, "prefetch_timeout")}.`,
  },
  store_down: {
    title: "Store down",
    why: "The store failed, or has yet to answer an earlier call, so the request went on without it.",
    advice: ({settings}) => checkStore(settings),
  },
  declined: {
    title: "No room to restore",
    why: "A lower tier had the tokens, but the device had no room for them, or the read was cancelled.",
    advice: ({settings}) => `Raise ${either([flag(settings, "kv_tokens"), settings.recurrent && flag(settings, "snapshots")])}.`,
  },
};

// In their order along a prompt.
const REASONS = {
  handoff: {
    title: "Lost in the handoff",
    why: "A prefill server computed them, but they did not arrive here.",
    advice: SAME_STORE,
  },
  ...RESTORE_FAULTS,
  no_snapshot: {
    title: "No snapshot",
    why: "Their KV was cached, but the model's recurrent layers can resume only from a snapshot, and none was there.",
    advice: snapshotAdvice,
  },
  evicted: {
    title: "Evicted",
    why: "They had been computed before, but were dropped to make room for other prompts.",
    advice: context => keepMore(context, `raise ${flag(context.settings, "kv_tokens")}`),
  },
  other_weights: {
    title: "Other weights",
    why: "They had been computed before, but under earlier weights or another adapter, which give other bits. "
      + "This is normal after an update, and no flag changes it.",
  },
  alignment: {
    title: "Rounded off",
    why: "Reuse ends at a multiple of 16 tokens (more on a GPU), and a prompt's last token is always computed. "
      + "This is normal, and no flag changes it.",
  },
  prefix_changed: {
    title: "After a change",
    why: "An earlier turn had these messages, but something before them has changed. Reuse stops at the first difference.",
    advice: "No flag helps: have the client add to the end of a chat, and leave the rest as it was.",
  },
  new: {
    title: "New",
    why: "No prompt that this server remembers began this way under the same `cache_salt`, so they had to be computed.",
  },
  scoring: {
    title: "Scored",
    why: "Their log-probabilities were requested, and were not cached with as many alternatives.",
    advice: "To reuse scores, ask for the same number of alternatives in each request, or for fewer.",
  },
  cache_disabled: {
    title: "Cache off",
    why: "The prefix cache is turned off, so every prompt is computed in full.",
    advice: "Start the server without `--no-prefix-cache`.",
  },
};

const WRITES = {
  stored: {title: "Written"},
  staging_full: {
    title: "Writes fell behind",
    why: "A block was evicted while it waited to be written to the store.",
    advice: ({settings}) => `Use a faster store, or raise ${flag(settings, "staging")}.`,
  },
  store_full: {
    title: "Store full",
    why: "A block was not written, because the store had no room for it.",
    advice: ({settings}) => settings.store === "redis"
      ? "In Redis, raise `maxmemory` or set `maxmemory-policy allkeys-lru`."
      : `Free some disk space, or ${enlargeStore(settings)}.`,
  },
  write_failed: {
    title: "Write failed",
    why: "A block was not written, because the store was down or refused it.",
    advice: ({settings}) => checkStore(settings),
  },
  timeout: {
    title: "Write timed out",
    advice: ({settings}) => `Check the store's load, or raise ${flag(settings, "write_timeout")}.`,
  },
  missing: {title: "Gone right after writing", advice: ({settings}) => `To keep it, ${enlargeStore(settings)}.`},
};

const PREFETCHES = {
  hit: {title: "Found", why: "The store had a part of this prompt."},
  no_store: {title: "Not searched", why: "This server has no store."},
  not_asked: {title: "Not searched", why: "The prompt's log-probabilities were requested, and the store keeps none."},
  below_threshold: {
    title: "Not searched",
    why: ({settings}) => `Fewer tokens were missing than ${flag(settings, "prefetch_threshold")}.`,
  },
  rate_limited: {
    title: "Too many searches",
    why: "The store was not searched, because the searches for this second were used up.",
    advice: ({settings}) => `Raise ${flag(settings, "prefetch_rate")}.`,
  },
  cold: {title: "Nothing more found", why: "The rest of this prompt was never written to the store, or was evicted from it."},
  no_snapshot: {title: "No snapshot found", why: "The store has more of this prompt's KV, but no snapshot to resume from."},
  ...RESTORE_FAULTS,
  staging_full: WRITES.staging_full,
  store_full: WRITES.store_full,
  write_failed: WRITES.write_failed,
};

const HANDOFFS = {
  complete: {title: "Handed off", why: "A prefill server computed the prompt, and this server read it from the store."},
  below_threshold: {
    title: "Computed here",
    why: "Fewer tokens were uncached than `--prefill-threshold`, so no prefill server was asked.",
  },
  store_down: {
    title: "Handoff skipped",
    why: "The store had just failed, so nothing could have been read back. The prompt was computed here.",
    advice: ({settings}) => checkStore(settings),
  },
  prefill_failed: {
    title: "Prefill server failed",
    why: "No prefill server took the prompt, or one failed midway. The prompt was computed here.",
    advice: "Check that the server at each `--prefill-url` is running, and read its log.",
  },
  timeout: {
    title: "Prefill server silent",
    why: "Its heartbeats stopped, so the prompt was computed here. That server is skipped for 10 seconds.",
    advice: "Check that server, or raise `--prefill-timeout`.",
  },
  mismatch: {
    title: "Prefill server differs",
    why: "It has other fingerprints than this server, or stored other tokens. The prompt was computed here.",
    advice: "Run the same release, weights, adapters and template on both. This server's log names the difference.",
  },
  not_stored: {
    title: "Handoff not written",
    why: "The prefill server computed the prompt, but could not write it to the store.",
    advice: "That server's dashboard and log say why.",
  },
  not_restored: {
    title: "Handoff not read",
    why: "The prefill server wrote the prompt to its store, but this server could not read it.",
    advice: ({report}) => report.prefetch === "cold" ? SAME_STORE : "The store search says why.",
  },
};

const DIVERGENCES = {
  tools: {
    title: "Tools changed",
    why: "A tool was added, removed, edited or moved.",
    advice: "Send the same tools in the same order in every turn.",
  },
  system_prompt: {
    title: "System prompt changed",
    why: "Its text differs from the last turn's.",
    advice: "Look for a date or an id in it, and move that to the latest message.",
  },
  message: {
    title: "Message changed",
    why: "That message was edited, or one was inserted or removed there.",
    advice: "Send earlier messages back unchanged, and replies with their reasoning.",
  },
  image: {
    title: "Image changed",
    why: "The text before it is the same, but its pixels differ.",
    advice: "Send earlier images back unchanged: an image that is scaled or compressed again is another image.",
  },
  template_options: {
    title: "Template options changed",
    why: "`chat_template_kwargs`, the reasoning effort or the switch for reasoning differs from the last turn's.",
    advice: "Keep them the same throughout a chat.",
  },
  tokenization: {
    title: "Same text, other tokens",
    why: "The model wrote its reply with other tokens than the tokenizer gives for that text. No flag changes this.",
  },
  rendering: {
    title: "Template rewrote a message",
    why: "The chat template now prints that message differently: it has dropped its reasoning, or tidied it.",
    advice: "Only a `--template` that leaves earlier turns as they were avoids this.",
  },
};

const WHOLE_MESSAGE = "The client's reply and the server's log have more of the message, which may quote the request.";

// Why a request was refused or has failed.
const CAUSES = {
  bad_request: {title: "Bad request", why: "The request cannot be served as it is written.", advice: WHOLE_MESSAGE},
  too_long: {
    title: "Prompt too long",
    why: ({settings}) => `A prompt and its output must fit in ${counted(settings.context_limit, "token")}.`,
    advice: contextAdvice,
  },
  no_key: {title: "Missing or wrong API key", advice: "Clients send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."},
  foreign_origin: {title: "Web page of another origin", advice: "If the page is yours, name it in `--allowed-origins`."},
  updates_disabled: {
    title: "Updates are off",
    why: "The route pauses the server or changes what it serves, and this server does not let clients do that.",
    advice: "If the client is your trainer, add `--allow-weight-updates`.",
  },
  no_adapter: {
    title: "No such adapter",
    why: "The request names an adapter that is not loaded, or no longer.",
    advice: "`/v1/models` lists those that are.",
  },
  no_route: {
    title: "No such route",
    why: "This server has nothing at the path that was asked for. The server's log has the path.",
    advice: "An OpenAI client's base URL ends in `/v1`, and an Anthropic client's does not.",
  },
  wrong_method: {title: "Wrong HTTP method", why: "The route exists, but not for this method.", advice: "Generate with `POST`."},
  stalled: {title: "Upload stalled", why: "The client stopped sending before its request was complete."},
  mismatch: {
    title: "Decode server differs",
    why: "It has other fingerprints than this server, so it could not use what is computed here.",
    advice: "Run the same release, weights, adapters and template on both. This server's log names the difference.",
  },
  too_large: {title: "Request too large", why: "The request is past a limit on its size.", advice: "Send less in one request."},
  busy: {
    title: "Server busy",
    why: "The server already held as much work as it accepts, and told the client to try again.",
    advice: "Send fewer requests at once, or raise the limit that was reached.",
  },
  client_left: {title: "Client left", why: "It disconnected before its request had started, so the work was stopped."},
  server_error: {title: "Server error", why: "Something went wrong in the server.", advice: "The server's log has the details."},
  unavailable: {
    title: "Engine unavailable",
    why: "The engine was unhealthy or shutting down, or was asked for a handoff while it was paused.",
    advice: "The server's log has the details.",
  },
  not_stored: {
    title: "Not written to the store",
    why: "The prompt was computed, but the decode server can only get it through the store.",
    advice: ({settings}) => checkStore(settings),
  },
};

const ROLES = {
  standalone: {title: "Standalone", why: "it computes prompts and replies"},
  prefill: {title: "Prefill server", why: "it computes prompts for decode servers"},
  decode: {title: "Decode server", why: "it hands long prompts to prefill servers"},
};

// A code that has no words is shown as it is.
function explain(table, code, context) {
  const entry = Object.hasOwn(table, code) ? table[code] : {title: code, why: "This page has no words for this code."};
  const resolve = part => (typeof part === "function" ? part(context) : part) ?? "";
  return {code, title: entry.title, why: resolve(entry.why), advice: resolve(entry.advice)};
}
