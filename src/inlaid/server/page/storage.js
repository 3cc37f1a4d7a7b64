// Keeps the turns and the settings in the browser. IndexedDB can hold files, and localStorage cannot.

const STORAGE_VERSION = 1;

class Storage {
  #opening;

  all(store) {
    return this.#run(store, "readonly", (entries) => entries.getAll());
  }

  put(store, entry) {
    return this.#run(store, "readwrite", (entries) => entries.put(entry));
  }

  delete(store, id) {
    return this.#run(store, "readwrite", (entries) => entries.delete(id));
  }

  clear(store) {
    return this.#run(store, "readwrite", (entries) => entries.clear());
  }

  async #run(store, mode, action) {
    try {
      const transaction = (await (this.#opening ??= this.#open())).transaction(store, mode);
      const request = action(transaction.objectStore(store));
      await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
      return request.result;
    } catch {
      throw new Error("this browser cannot keep the conversation, so a reload will lose it");
    }
  }

  async #open() {
    const request = indexedDB.open(`inlaid ${location.pathname}`, STORAGE_VERSION);
    request.onupgradeneeded = () => {
      for (const name of ["turns", "settings"]) request.result.createObjectStore(name, { keyPath: "id" });
    };
    await new Promise((onsuccess, onerror) => Object.assign(request, { onsuccess, onerror }));
    return request.result;
  }
}
