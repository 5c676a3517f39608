// Files that go with a message. The server judges what they are by their bytes.

import { button, h, link } from "./dom.js";

const MAX_BYTES = 20 * 1024 * 1024; // The server takes no larger file of any kind.
const MAX_IMAGE_BYTES = 3_900_000; // These two are the most that every provider takes.
const MAX_SIDE = 8000;
const SCALED_SIDE = 2048;
const PICTURE = /^data:image\/(png|jpeg|gif|webp);base64,/;

/** A chosen, pasted or dropped file, as a message's part. */
export async function readFile(file) {
  const refusal = (why) => new Error(`${file.name} was not attached: ${why}.`);
  if (!file.size) throw refusal("it is empty");
  const data = await fitted(file);
  if (data.size > MAX_BYTES) throw refusal("it is larger than 20 MiB");
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(refusal("it is a folder, or cannot be read"));
    reader.readAsDataURL(data);
  });
  return { type: "file", mediaType: data.type || "text/plain", filename: file.name, url };
}

/** A picture that is too large, or of a kind that only browsers read, as a smaller JPEG. */
async function fitted(file) {
  const image = await createImageBitmap(file).catch(() => null);
  if (!image) return file;
  const side = Math.max(image.width, image.height);
  const isUsual = PICTURE.test(`data:${file.type};base64,`);
  if (isUsual && file.size <= MAX_IMAGE_BYTES && side <= MAX_SIDE) return file;
  const scaled = (length) => Math.ceil(length * Math.min(1, SCALED_SIDE / side));
  const canvas = new OffscreenCanvas(scaled(image.width), scaled(image.height));
  const pen = canvas.getContext("2d");
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height); // JPEG would turn what is transparent black.
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.85 });
}

/** A list item for a file. Only an image that the message itself holds is shown; none is fetched. */
export function fileItem({ url = "", filename, mediaType = "" }, remove) {
  const name = filename || (mediaType.startsWith("image") ? "Image" : "File");
  const picture = PICTURE.test(url) && h("img", { src: url, alt: remove ? "" : name });
  const label = (remove || !picture) && (link(url, name) ?? h("span", { title: name }, name));
  return h(
    "li",
    {},
    picture,
    label,
    remove && button("×", remove, { class: "quiet", "aria-label": `Remove ${name}` }),
  );
}
