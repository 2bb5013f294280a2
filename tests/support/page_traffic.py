"""Requests that cause hits in every tier and several miss reasons on a tiny hybrid with `FLAGS` and a store."""

FLAGS = ("--kv-tokens", 4096, "--snapshots", 16, "--host-cache", "32M", "--store-size", "64M")
SECRET = "swordfish"


def send_traffic(server):
    """Returns each reply's `cache_report` by its id, oldest first."""
    reports = {}

    def ask(route, **body):
        reply = server.post(route, **{"max_tokens": 24, "temperature": 0, "cache_salt": SECRET} | body)
        reports[reply["id"]] = reply["cache_report"]

    def chat(route, *texts):
        roles = ["user", "assistant"] * len(texts)
        ask(route, messages=[{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)])

    task = f"The password is {SECRET}. " * 50
    turns = [task, "Noted.", "Now list the files. " * 20, "There are none.", "Then make some. " * 20]
    chat("/v1/messages", *turns[:1])
    server.post("/flush_cache")
    chat("/v1/messages", *turns[:3])
    ask("/v1/completions", prompt="This pushes the chat off the device. " * 100)
    chat("/v1/messages", *turns)
    chat("/v1/chat/completions", task[:700] + "Or is it another? " * 20)
    ask("/v1/completions", prompt=task[:300], echo=True, logprobs=0)
    chat("/v1/messages", *turns, "Done.", "Thank you.")
    for day in ("Monday", "Tuesday"):
        system = {"role": "system", "content": f"Answer briefly. Today is {day}."}
        ask("/v1/chat/completions", messages=[system, {"role": "user", "content": "Plan my week. " * 30}])
    return reports
