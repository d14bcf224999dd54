//! Hex that is plain, spaced, `\x` or `0x`, maybe in a C array.

/// All the bytes, and where among them each line ends.
pub(super) fn lines(text: &str, lines_before: usize) -> Result<(Vec<u8>, Vec<usize>), String> {
    let bytes_of = |(index, line): (usize, &str)| {
        let code = ["//", "/*", "#"]
            .iter()
            .fold(line, |code, comment| code.split(comment).next().unwrap_or(code));
        let list = match code.rsplit_once('=') {
            // `xxd -i` declares the array's length after it.
            Some((name, _)) if name.trim_end().to_lowercase().ends_with("_len") => "",
            Some((_declaration, list)) => list,
            None => code,
        };
        let mut bytes = Vec::new();
        for word in list
            .split(|c: char| c.is_whitespace() || ",;:-_{}[]\"'\\".contains(c))
            .filter(|word| !word.is_empty())
        {
            let digits =
                match ["0x", "0X", "x", "X"].iter().find_map(|prefix| word.strip_prefix(prefix)) {
                    Some(digit) if digit.len() == 1 => format!("0{digit}"),
                    digits => digits.unwrap_or(word).to_owned(),
                };
            bytes.extend(const_hex::decode(&digits).map_err(|_| {
                let word: String = word.chars().take(20).collect();
                format!("not a pcap or pcapng file, and as hex, line {} has {word:?}, which is not whole bytes", lines_before + index + 1)
            })?);
        }
        Ok::<_, String>(bytes)
    };
    let (mut bytes, mut ends) = (Vec::new(), Vec::new());
    for line in text.lines().enumerate() {
        bytes.extend(bytes_of(line)?);
        ends.push(bytes.len());
    }
    Ok((bytes, ends))
}
