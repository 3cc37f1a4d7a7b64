// The question that is being put together.

// For files to which the system gives no media type.
const SUFFIXES = {
  video: /\.(mkv|mov|avi|flv|m2?ts|wmv)$/i,
  audio: /\.(flac|opus|m4a|aiff?|amr)$/i,
  file: /\.(pdf|tiff?)$/i,
};

class Draft {
  #previews = new Map(); // By attachment.
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  get attachments() {
    return [...this.#previews.keys()];
  }

  attach(files) {
    const added = Array.from(files, (file) => ({ file, name: file.name, kind: kindOf(file) }));
    this.#hold([...this.attachments, ...added]);
    byId("question").focus();
  }

  /** Empties the draft, and gives what it held; null if that was nothing. */
  take() {
    const taken = { text: byId("question").value.trim(), attachments: this.attachments };
    byId("question").value = "";
    this.#hold([]);
    return taken.text || taken.attachments.length ? taken : null;
  }

  /** Returns a question to the draft, ahead of whatever has been typed or attached since. */
  putBack(text, attachments) {
    byId("question").value = [text, byId("question").value].filter(Boolean).join("\n");
    this.#hold([...attachments.map(({ file, name, kind }) => ({ file, name, kind })), ...this.attachments]);
  }

  #remove(attachment) {
    this.#hold(this.attachments.filter((other) => other !== attachment));
    byId("question").focus();
  }

  #hold(attachments) {
    const before = this.#previews;
    const preview = (given) => before.get(given) ?? previewOf(given, () => this.#remove(given));
    this.#previews = new Map(attachments.map((given) => [given, preview(given)]));
    for (const [given, figure] of before) if (!this.#previews.has(given)) discard(figure);
    byId("attachments").replaceChildren(...this.#previews.values());
    this.#onChange();
  }
}

/** What is unknown goes as a picture: the server reads the content, and says what it is. */
function kindOf({ type, name }) {
  if (["application/pdf", "image/tiff"].includes(type)) return "file";
  const matches = (kind) => type.startsWith(kind) || SUFFIXES[kind].test(name);
  return Object.keys(SUFFIXES).find(matches) ?? "image";
}
