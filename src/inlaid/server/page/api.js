// Speaks to the server. Paths are relative, so the page also works under a proxy's prefix.

const POLL_MILLISECONDS = 400;

class Api {
  #key = "";
  #askForKey;

  /** `askForKey(wasWrong)` resolves to a key, or to nothing if the user declines. */
  constructor(askForKey) {
    this.#askForKey = askForKey;
  }

  async models() {
    const { data } = await (await this.#call("v1/models")).json();
    return data.filter((model) => !model.alias_of);
  }

  /** Markdown as a tree; null if the server does not give one. */
  tree(text) {
    return this.#aside("page/markdown", { method: "POST", body: JSON.stringify({ text }) });
  }

  // The calls below take a `watcher`: a `signal` to abort by, and a `report(progress)`.

  /** Yields chunks: the role, each token, and then the usage. */
  chat(fields, watcher) {
    const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
    return this.#stream("v1/chat/completions", body, watcher);
  }

  /** Yields each `delta` of the text, and then the whole with its subtitles. */
  transcribe(model, file, prompt, watcher) {
    const body = new FormData();
    for (const field of Object.entries({ model, file, prompt, stream: true })) body.append(...field);
    for (const format of ["srt", "vtt"]) body.append("include[]", format);
    return this.#stream("v1/audio/transcriptions", body, watcher);
  }

  /** Yields pages. */
  read(model, name, url, watcher) {
    const document = { document_name: name, document_url: url };
    const fields = { model, document, stream: true, include_page_image: true, image_limit: 0 };
    return this.#stream("v1/ocr", JSON.stringify(fields), watcher);
  }

  async speak(model, input, watcher) {
    const { request, stopPolling } = this.#watched(watcher);
    try {
      const body = JSON.stringify({ model, input, response_format: "wav" });
      const response = await this.#call("v1/audio/speech", { ...request, body });
      const warnings = JSON.parse(response.headers.get("X-Inlaid-Warnings") ?? "[]");
      return { sound: await response.blob().catch(lostConnection), warnings };
    } finally {
      stopPolling();
    }
  }

  async *#stream(path, body, watcher) {
    const { request, stopPolling } = this.#watched(watcher);
    try {
      for await (const line of events(await this.#call(path, { ...request, body }))) {
        if (line === "[DONE]") return;
        const event = JSON.parse(line);
        if (event.error) throw new Error(event.error.message);
        if (event.choices) stopPolling(); // From here on, the tokens show the progress.
        yield event;
      }
      lostConnection();
    } finally {
      stopPolling();
    }
  }

  /** A POST with an id, whose progress is reported until `stopPolling` is called. */
  #watched(watcher) {
    const id = randomId();
    let timer;
    const poll = async () => {
      const progress = await this.#aside(`page/progress/${id}`);
      if (!timer) return;
      if (progress?.task) watcher.report(progress);
      timer = setTimeout(poll, POLL_MILLISECONDS);
    };
    watcher.report({ task: "Sending" });
    timer = setTimeout(poll, POLL_MILLISECONDS);
    const stopPolling = () => {
      if (timer) watcher.report(null);
      timer = clearTimeout(timer);
    };
    const headers = { "X-Client-Request-Id": id };
    return { request: { method: "POST", headers, signal: watcher.signal }, stopPolling };
  }

  async #call(path, request = {}) {
    const response = await this.#fetch(path, request).catch(lostConnection);
    if (response.ok) return response;
    if (response.status === 401) {
      this.#key = await this.#askForKey(Boolean(this.#key));
      if (this.#key) return this.#call(path, request);
      throw new Error("this server needs an API key; press Enter key to give it");
    }
    const body = await response.json().catch(() => null); // A proxy's error may be anything.
    throw new Error(body?.error?.message ?? `the server answered with status ${response.status}`);
  }

  /** A call that the page can do without, so any failure gives null. */
  #aside(path, request = {}) {
    return this.#fetch(path, request)
      .then((response) => (response.ok ? response.json() : null))
      .catch(() => null);
  }

  #fetch(path, request) {
    const headers = { ...request.headers };
    if (typeof request.body === "string") headers["Content-Type"] = "application/json";
    // A header holds bytes, and a key may hold any character.
    const key = String.fromCharCode(...new TextEncoder().encode(this.#key));
    if (key) headers.Authorization = `Bearer ${key}`;
    return fetch(path, { ...request, headers });
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lostConnection);
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield line.slice("data: ".length);
  }
}

function lostConnection() {
  throw new Error("the connection to the server was lost");
}

// Not `randomUUID`, which a page lacks if it came over plain HTTP from another machine.
const randomId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
