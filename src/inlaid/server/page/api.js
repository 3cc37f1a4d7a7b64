// Speaks to the server. Paths are relative, so the page also works under a proxy's prefix.

class Api {
  #key = "";
  #askForKey;

  /** `askForKey(wasWrong)` resolves to a key, or to nothing if the user declines. */
  constructor(askForKey) {
    this.#askForKey = askForKey;
  }

  async models() {
    const { data } = await (await this.#call("v1/models")).json();
    return data;
  }

  async transcribe(model, file, prompt, signal) {
    const body = new FormData();
    for (const field of Object.entries({ model, file, prompt })) body.append(...field);
    const response = await this.#call("v1/audio/transcriptions", { method: "POST", body, signal });
    return response.json().catch(lostConnection);
  }

  async speak(model, input, signal) {
    const body = JSON.stringify({ model, input, response_format: "wav" });
    const response = await this.#call("v1/audio/speech", { method: "POST", body, signal });
    const warnings = JSON.parse(response.headers.get("X-Inlaid-Warnings") ?? "[]");
    return { sound: await response.blob().catch(lostConnection), warnings };
  }

  /** Yields chunks: the role, each token, and then the usage. `onSend` is called at each try. */
  async *chat(model, messages, signal, onSend) {
    const fields = { model, messages, stream: true, stream_options: { include_usage: true } };
    const request = { method: "POST", body: JSON.stringify(fields), signal };
    for await (const event of events(await this.#call("v1/chat/completions", request, onSend))) {
      if (event === "[DONE]") return;
      const chunk = JSON.parse(event);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
    lostConnection();
  }

  async #call(path, request = {}, onSend) {
    const headers = request.body instanceof FormData ? {} : { "Content-Type": "application/json" };
    // A header holds bytes, and a key may hold any character.
    const key = String.fromCharCode(...new TextEncoder().encode(this.#key));
    if (key) headers.Authorization = `Bearer ${key}`;
    onSend?.();
    const response = await fetch(path, { ...request, headers }).catch(lostConnection);
    if (response.ok) return response;
    if (response.status === 401) {
      this.#key = await this.#askForKey(Boolean(key));
      if (this.#key) return this.#call(path, request, onSend);
    }
    const body = await response.json().catch(() => null); // A proxy's error may be anything.
    throw new Error(body?.error?.message ?? `the server answered with status ${response.status}`);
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
