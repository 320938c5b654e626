import { createElement } from "./dom.js";
import { postForm } from "./request.js";

const WAV_HEADER_BYTES = 44;

/** Return whether the browser found an audio track that it can decode. It skips others, such as AC-3, without an error. */
function hasDecodableAudio(media) {
  if (media.captureStream) {
    const stream = media.captureStream();
    const hasAudio = stream.getAudioTracks().length > 0;
    for (const track of stream.getTracks()) track.stop();
    return hasAudio;
  }
  return media.mozHasAudio ?? media.audioTracks?.length !== 0;
}

/** Plays a file. Where the browser cannot play its audio, the server extracts that, and `media` is replaced. */
export class Player {
  element = createElement("div");
  objectUrls = [];
  abortController = new AbortController();

  constructor(file) {
    this.file = file;
    this.setMedia(file.type.startsWith("audio") ? "audio" : "video", file);
    this.media.onerror = () => this.extractAudio();
    this.media.onloadeddata = () => {
      if (!hasDecodableAudio(this.media)) this.extractAudio();
    };
  }

  setMedia(tag, blob) {
    this.objectUrls.push(URL.createObjectURL(blob));
    this.media = createElement(tag, { controls: true, playsInline: true, src: this.objectUrls.at(-1) });
    this.element.replaceChildren(this.media);
  }

  async extractAudio() {
    this.media.onerror = null;
    this.media.hidden = Boolean(this.media.error);
    const audio = await postForm("page/audio", [["recording", this.file]], this.abortController.signal)
      .then((response) => response.blob())
      .catch(() => null); // the prediction reports the error of a damaged file
    if (!(audio?.size > WAV_HEADER_BYTES)) return;
    this.setMedia("audio", audio);
    if (this.requestedTime !== undefined) this.playFrom(this.requestedTime); // an utterance was clicked meanwhile
  }

  /** Call `listener` whenever the position or the paused state changes, until `signal` aborts. */
  addListener(listener, signal) {
    for (const type of ["timeupdate", "play", "pause"]) this.element.addEventListener(type, listener, { capture: true, signal });
  }

  playFrom(time) {
    this.requestedTime = time;
    this.media.currentTime = time;
    this.media.play().catch(() => {}); // the next click may interrupt it
  }

  close() {
    this.abortController.abort();
    this.media.pause();
    for (const url of this.objectUrls) URL.revokeObjectURL(url);
  }
}
