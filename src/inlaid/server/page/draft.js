// The question that is being put together, and how it becomes a message.

const LOW_DETAIL = { image: { detail: "low" }, file: { detail: "low" }, video: { max_frames: 8 } };
// For files to which the system gives no media type.
const SUFFIXES = {
  video: /\.(mkv|mov|avi|flv|m2?ts|wmv)$/i,
  audio: /\.(flac|opus|m4a|aiff?|amr)$/i,
  file: /\.(pdf|tiff?)$/i,
};

class Draft {
  #attachments = [];

  attach(files) {
    const added = Array.from(files, (file) => {
      const attachment = { file, kind: kindOf(file), url: URL.createObjectURL(file) };
      attachment.preview = previewOf(attachment, () => this.#remove(attachment));
      return attachment;
    });
    this.#hold([...this.#attachments, ...added]);
    byId("question").focus();
  }

  /** Empties the draft, and gives what it held; null if that was nothing. */
  take() {
    const taken = { text: byId("question").value.trim(), attachments: this.#attachments };
    byId("question").value = "";
    this.#hold([]);
    return taken.text || taken.attachments.length ? taken : null;
  }

  /** Ahead of whatever has been typed or attached since. */
  putBack({ text, attachments }) {
    byId("question").value = [text, byId("question").value].filter(Boolean).join("\n");
    this.#hold([...attachments, ...this.#attachments]);
  }

  #remove(attachment) {
    URL.revokeObjectURL(attachment.url);
    this.#hold(this.#attachments.filter((other) => other !== attachment));
    byId("question").focus();
  }

  #hold(attachments) {
    this.#attachments = attachments;
    byId("attachments").replaceChildren(...attachments.map(({ preview }) => preview));
  }
}

/** What is unknown goes as a picture: the server reads the content, and says what it is. */
function kindOf({ type, name }) {
  if (["application/pdf", "image/tiff"].includes(type)) return "file";
  const matches = (kind) => type.startsWith(kind) || SUFFIXES[kind].test(name);
  return Object.keys(SUFFIXES).find(matches) ?? "image";
}

async function messageOf({ text, attachments }, lowDetail) {
  const parts = attachments.map(async ({ file, kind }) => {
    const [url, options] = [await dataUrlOf(file), lowDetail && LOW_DETAIL[kind]];
    if (kind === "file") return { type: kind, file: { filename: file.name, file_data: url, ...options } };
    return { type: `${kind}_url`, [`${kind}_url`]: { url, ...options } };
  });
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: attachments.length ? await Promise.all(parts) : text };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    const refuse = () => reject(new Error(`${file.name} is unreadable, or too large to send`));
    reader.onloadend = () => (reader.result ? resolve(reader.result) : refuse());
    reader.readAsDataURL(file);
  });
}
