//! `cepctl encode` takes any JSON object, or says what is wrong with it.
#![no_main]

#[path = "../../tools/src/capture/from_json.rs"]
mod from_json;

use rdma_cep::mad::Mad;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(object) = serde_json::from_slice(bytes) else { return };
    match from_json::route(&object).and_then(|_| from_json::message(&object)) {
        Ok(mad) => drop(Mad::parse(&mad).map(from_json::other_bits)),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
});
