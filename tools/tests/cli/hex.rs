//! Messages that were pasted or logged as hex.

use std::io::Write;

use crate::forms::own_frames;
use crate::run::*;

#[test]
fn every_form_of_hex_gives_the_same_message() {
    let frame = own_frames().swap_remove(0).bytes;
    let pdata = Ran::of(cepctl("decode --json").arg(own_capture())).json()[0]["pdata"].clone();
    for bytes in [&frame[..], &frame[14..], &frame[42..], &frame[42..318], &frame[62..318]] {
        let each = |width: usize, gap: &str, one: &dyn Fn(u8) -> String| {
            bytes
                .chunks(width)
                .map(|row| row.iter().map(|&byte| one(byte)).collect::<Vec<_>>().join(gap) + gap)
                .collect::<Vec<_>>()
                .join("\n")
        };
        let mut texts = vec![
            const_hex::encode(bytes),
            const_hex::encode_prefixed(bytes),
            each(16, " ", &|byte| format!("{byte:02x}")),
            each(500, ":", &|byte| format!("{byte:02x}")),
            each(16, "", &|byte| format!("\\x{byte:02x}")),
            format!(
                "static const unsigned char pkt[{}] = {{ /* a REQ */\n{}\n}};",
                bytes.len(),
                each(8, ", ", &|byte| format!("{byte:#x}"))
            ),
        ];
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        for (program, option) in [
            ("xxd", "-g2"),
            ("xxd", "-a"),
            ("xxd", "-c32"),
            ("xxd", "-p"),
            ("xxd", "-i"),
            ("hexdump", "-C"),
        ] {
            texts.extend(
                tool(program, [option, file.path().to_str().unwrap()])
                    .map(|text| String::from_utf8(text).unwrap()),
            );
        }
        for text in texts {
            let utf16: Vec<_> = "\u{feff}"
                .encode_utf16()
                .chain(text.encode_utf16())
                .flat_map(u16::to_le_bytes)
                .collect();
            for variant in [
                text.to_uppercase().into_bytes(),
                text.replace('\n', "\r\n").into(),
                text.replace('\n', "\r").into(),
                utf16,
                text.replace(' ', "\u{a0}").into(),
                text.clone().into(),
            ] {
                let ran = run_on("decode --json", &variant);
                assert!(
                    ran.lines().len() == 1 && ran.json()[0]["pdata"] == pdata,
                    "{ran:?}\n{text}"
                );
            }
        }
    }
    for (program, option) in [
        ("tshark", "-x"),
        ("tshark", "-Px"),
        ("tshark", "-Vx"),
        ("tcpdump", "-nxx"),
        ("tcpdump", "-nX"),
    ] {
        if let Some(dump) = tool(program, [option, "-r", own_capture().to_str().unwrap()]) {
            let lines = run_on("decode --json", &dump).json();
            assert_eq!(
                (lines.len(), &lines[39]["frame"], &lines[39]["icrc"]),
                (40, &66.into(), &"good".into()),
                "{program} {option}"
            );
        }
    }
}

fn kinds(ran: &Ran) -> Vec<String> {
    ran.lines().iter().map(|line| line["message"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn frames_that_were_logged_one_after_another_are_all_read() {
    let frames = &own_frames()[..5];
    // As `xxd -p` prints each, as one line each, and with nothing to show where one ends.
    let wrapped =
        |bytes: &[u8]| bytes.chunks(30).map(|row| const_hex::encode(row) + "\n").collect();
    for text in [
        frames.iter().map(|frame| wrapped(&frame.bytes)).collect::<Vec<String>>().concat(),
        frames.iter().map(|frame| const_hex::encode(&frame.bytes) + "\n").collect(),
        wrapped(&frames.iter().flat_map(|frame| frame.bytes.clone()).collect::<Vec<_>>()),
    ] {
        let ran = run_on("decode --json", text.as_bytes());
        assert_eq!(
            (kinds(&ran).join(" ").as_str(), ran.stderr.as_str()),
            ("REQ REP RTU DREQ DREP", "")
        );
    }
}

#[test]
fn a_line_that_cannot_be_read_is_named_and_the_others_are_kept() {
    let mut lines: Vec<_> =
        own_frames()[..5].iter().map(|frame| const_hex::encode(&frame.bytes[62..318])).collect();
    lines[2].truncate(510);
    let ran = run_on("decode --json", lines.join("\n").as_bytes());
    ran.complains(0, "line 3: its 255 bytes");
    assert_eq!(kinds(&ran), ["REQ", "REP", "DREQ", "DREP"]);
}

#[test]
fn a_log_may_be_of_any_length() {
    let frame = own_frames().swap_remove(0).bytes;
    let one: String = frame.chunks(30).map(|row| const_hex::encode(row) + "\n").collect();
    let summary = &run_on("explain --json", one.repeat(15_000).as_bytes()).json()[0];
    assert_eq!(summary["messages"], 15_000);
}

#[test]
fn colour_codes_are_passed_over() {
    let row = |(number, row): (usize, &[u8])| {
        let bytes: String =
            row.iter().map(|byte| format!(" \x1b[1;3{}m{byte:02x}\x1b[0m", byte % 8)).collect();
        format!("\x1b[90m{:08x}:\x1b[0m{bytes}\r\n", number * 16)
    };
    let text: String = own_frames()[0].bytes.chunks(16).enumerate().map(row).collect();
    let decoded = run_on("decode --json", text.as_bytes()).json();
    assert_eq!((&decoded[0]["message"], &decoded[0]["icrc"]), (&"REQ".into(), &"good".into()));
}
