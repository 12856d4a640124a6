//! Refusing images, audio, video and files, wherever clients put them.

use crate::error::Result;
use crate::field::Field;

const WHY: &str = "warpline runs only the text model of a checkpoint, even a multimodal one, so send text alone";

/// What the `type` of a part or an item starts with, after any `input_`.
const KINDS: [&str; 6] = ["image", "audio", "video", "file", "document", "computer_screenshot"];

/// The members that carry them in a request, a message or a part, as OpenAI, vLLM, SGLang and Ollama spell them.
const MEMBERS: [&str; 9] = [
    "image_url",
    "audio_url",
    "video_url",
    "input_audio",
    "images",
    "image_data",
    "audio_data",
    "video_data",
    "multi_modal_data",
];

/// Refuses an object that is one of them, or has one as a member.
pub(crate) fn refuse(object: &Field) -> Result<()> {
    let field = object.get("type");
    let kind = field.value().and_then(|kind| kind.as_str()).unwrap_or_default();
    if KINDS.iter().any(|start| kind.trim_start_matches("input_").starts_with(start)) {
        return Err(field.invalid(format!("is `{kind:.40}`, but {WHY}")));
    }
    object.refuse(&MEMBERS.map(|member| (member, WHY)))
}

/// Refuses the `audio` of an earlier turn.
pub(crate) fn refuse_audio(message: &Field) -> Result<()> {
    message.refuse(&[("audio", WHY)])
}
