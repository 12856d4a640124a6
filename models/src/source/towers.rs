//! The parts of a multimodal checkpoint that read images and sound. They are neither loaded nor downloaded.

/// The modules that stand beside the text model in a wrapper: encoders, and what projects their results into it.
const TOWERS: [&str; 8] = [
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "multi_modal_projector",
    "vision_embedder",
    "vision_model",
    "vision_tower",
    "visual",
];

/// Whether the text model has no use for this tensor because it is a tower's. An unknown name is not.
pub(crate) fn is_tower(tensor_name: &str) -> bool {
    let name = tensor_name.strip_prefix("model.").unwrap_or(tensor_name);
    name.split_once('.').is_some_and(|(module, _)| TOWERS.contains(&module))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tower_is_told_by_the_whole_name_of_its_outermost_module() {
        for (name, expected) in [
            ("vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight", true),
            ("multi_modal_projector.linear_1.weight", true),
            ("model.visual.blocks.0.attn.qkv.weight", true),
            ("model.audio_tower.layers.0.norm_out.weight", true),
            ("model.embed_vision.embedding_projection.weight", true),
            ("model.language_model.layers.0.self_attn.q_proj.weight", false),
            ("model.language_model.embed_tokens_per_layer.weight", false),
            ("language_model.model.embed_tokens.weight", false),
            ("model.layers.0.visual.weight", false),
            ("model.visual_gate.weight", false),
            ("mtp.fc.weight", false),
            ("lm_head.weight", false),
        ] {
            assert_eq!(is_tower(name), expected, "{name}");
        }
    }
}
