//! Generation with RoPE frequencies that depend on the sequence length.

use tensor_graph::pretrained::{GeneratorOptions, Request, TokenGenerator};

use super::*;

#[derive(Clone, Deserialize)]
pub(super) struct Generation {
    prompt: Vec<u32>,
    num_beams: usize,
    tokens: Vec<u32>,
}

#[test]
fn tokens_beyond_the_original_context_match_transformers() -> Result {
    for name in ["phi3_generation", "dynamic_rope_generation"] {
        let case = get_case(name);
        let Pretrained { model, params, .. } = case.load(&LoadOptions::new())?;
        // The first requests fill the batch, so a recomputed one has no spare slot.
        let options = GeneratorOptions::new().max_batch_size(4);
        let mut generator = TokenGenerator::new(&model, &params, options)?;
        let (mut actual, mut expected) = (BTreeMap::<_, Vec<u32>>::new(), BTreeMap::new());
        for Generation { prompt, num_beams, tokens } in case.generations {
            let mut request = Request { prompt, ..Request::default() };
            (request.config.num_beams, request.config.max_new_tokens) =
                (num_beams, Some(tokens.len()));
            expected.insert(generator.submit(request)?, tokens);
        }
        while !generator.is_idle() {
            for event in generator.step()? {
                event.finish.transpose()?;
                actual.entry(event.request).or_default().extend(event.tokens);
            }
        }
        assert_eq!(actual, expected, "{name}");
    }
    Ok(())
}
