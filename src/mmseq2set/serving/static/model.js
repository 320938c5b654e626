// The served model's description.
export const model = await (await fetch("page/model")).json();

/** Return "table", "audio", "video", "image" or "transcript", or undefined if the model cannot read `file`. */
export function getFileKind(file) {
  const suffix = file.name.toLowerCase().match(/\.[^.]*$/)?.[0];
  return model.fileKinds[suffix];
}

/** A recording with an unknown suffix, such as one from the microphone, is recognized by its MIME type. */
export function isRecording(file) {
  return /^(audio|video)/.test(getFileKind(file) ?? file.type);
}
