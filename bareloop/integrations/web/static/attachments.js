// Files that go with a message. The server judges what they are by their bytes.

import { button, h, link } from "./dom.js";

const MAX_BYTES = 20 * 1024 * 1024; // The server takes no larger file of any kind.
const PICTURE = /^data:image\/(png|jpeg|gif|webp);base64,/;

/** A chosen, pasted or dropped file, as a message's part. */
export function readFile(file) {
  return new Promise((resolve, reject) => {
    const refuse = (why) => reject(new Error(`${file.name} was not attached: ${why}.`));
    if (file.size > MAX_BYTES) return refuse("it is larger than 20 MiB");
    if (!file.size) return refuse("it is empty");
    const reader = new FileReader();
    const mediaType = file.type || "text/plain";
    reader.onload = () =>
      resolve({ type: "file", mediaType, filename: file.name, url: reader.result });
    reader.onerror = () => refuse("it is a folder, or cannot be read");
    reader.readAsDataURL(file);
  });
}

/** A list item for a file. Only an image that the message itself holds is shown; none is fetched. */
export function fileItem({ url, filename, mediaType }, remove) {
  const name = filename || (mediaType.startsWith("image") ? "Image" : "File");
  const picture = PICTURE.test(url) && h("img", { src: url, alt: remove ? "" : name });
  const label = (remove || !picture) && (link(url, name) ?? h("span", {}, name));
  return h(
    "li",
    {},
    picture,
    label,
    remove && button("×", remove, { class: "quiet", "aria-label": `Remove ${name}` }),
  );
}
