//! Whisper's languages and the ways in which people spell them.

/// The `language` that asks for one to be detected for each stretch of speech.
pub const MIXED: &str = "mixed";

/// Codes and English names, in the order of their tokens.
#[rustfmt::skip]
const LANGUAGES: [(&str, &str); 100] = [
    ("en", "english"), ("zh", "chinese"), ("de", "german"), ("es", "spanish"),
    ("ru", "russian"), ("ko", "korean"), ("fr", "french"), ("ja", "japanese"),
    ("pt", "portuguese"), ("tr", "turkish"), ("pl", "polish"), ("ca", "catalan"),
    ("nl", "dutch"), ("ar", "arabic"), ("sv", "swedish"), ("it", "italian"),
    ("id", "indonesian"), ("hi", "hindi"), ("fi", "finnish"), ("vi", "vietnamese"),
    ("he", "hebrew"), ("uk", "ukrainian"), ("el", "greek"), ("ms", "malay"),
    ("cs", "czech"), ("ro", "romanian"), ("da", "danish"), ("hu", "hungarian"),
    ("ta", "tamil"), ("no", "norwegian"), ("th", "thai"), ("ur", "urdu"),
    ("hr", "croatian"), ("bg", "bulgarian"), ("lt", "lithuanian"), ("la", "latin"),
    ("mi", "maori"), ("ml", "malayalam"), ("cy", "welsh"), ("sk", "slovak"),
    ("te", "telugu"), ("fa", "persian"), ("lv", "latvian"), ("bn", "bengali"),
    ("sr", "serbian"), ("az", "azerbaijani"), ("sl", "slovenian"), ("kn", "kannada"),
    ("et", "estonian"), ("mk", "macedonian"), ("br", "breton"), ("eu", "basque"),
    ("is", "icelandic"), ("hy", "armenian"), ("ne", "nepali"), ("mn", "mongolian"),
    ("bs", "bosnian"), ("kk", "kazakh"), ("sq", "albanian"), ("sw", "swahili"),
    ("gl", "galician"), ("mr", "marathi"), ("pa", "punjabi"), ("si", "sinhala"),
    ("km", "khmer"), ("sn", "shona"), ("yo", "yoruba"), ("so", "somali"),
    ("af", "afrikaans"), ("oc", "occitan"), ("ka", "georgian"), ("be", "belarusian"),
    ("tg", "tajik"), ("sd", "sindhi"), ("gu", "gujarati"), ("am", "amharic"),
    ("yi", "yiddish"), ("lo", "lao"), ("uz", "uzbek"), ("fo", "faroese"),
    ("ht", "haitian creole"), ("ps", "pashto"), ("tk", "turkmen"), ("nn", "nynorsk"),
    ("mt", "maltese"), ("sa", "sanskrit"), ("lb", "luxembourgish"), ("my", "myanmar"),
    ("bo", "tibetan"), ("tl", "tagalog"), ("mg", "malagasy"), ("as", "assamese"),
    ("tt", "tatar"), ("haw", "hawaiian"), ("ln", "lingala"), ("ha", "hausa"),
    ("ba", "bashkir"), ("jw", "javanese"), ("su", "sundanese"), ("yue", "cantonese"),
];

/// Other names and codes in use, each after the code that Whisper has for it.
#[rustfmt::skip]
const ALIASES: [(&str, &str); 54] = [
    ("zh", "mandarin"), ("zh", "cmn"), ("es", "castilian"), ("ca", "valencian"),
    ("nl", "flemish"), ("ro", "moldavian"), ("ro", "moldovan"), ("my", "burmese"),
    ("ht", "haitian"), ("lb", "letzeburgesch"), ("ps", "pushto"), ("pa", "panjabi"),
    ("si", "sinhalese"), ("fa", "farsi"), ("tl", "filipino"), ("tl", "fil"),
    ("no", "nb"), ("he", "iw"), ("id", "in"), ("yi", "ji"),
    ("jw", "jv"),
    // ISO 639-2's bibliographic codes, which media files carry.
    ("sq", "alb"), ("hy", "arm"), ("eu", "baq"), ("my", "bur"), ("zh", "chi"), ("cs", "cze"), ("nl", "dut"),
    ("fr", "fre"), ("ka", "geo"), ("de", "ger"), ("el", "gre"), ("is", "ice"), ("mk", "mac"), ("mi", "mao"),
    ("ms", "may"), ("fa", "per"), ("ro", "rum"), ("sk", "slo"), ("bo", "tib"), ("cy", "wel"),
    // ISO 639-3's codes for the standard form of a macrolanguage.
    ("ar", "arb"), ("fa", "pes"), ("ms", "zsm"), ("sw", "swh"), ("et", "ekk"), ("lv", "lvs"), ("az", "azj"),
    ("uz", "uzn"), ("mn", "khk"), ("ne", "npi"), ("mg", "plt"), ("yi", "ydd"), ("sq", "als"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Language(u8);

impl Language {
    pub const ENGLISH: Self = Self(0);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..LANGUAGES.len() as u8).map(Self)
    }

    /// Reads a code of two or three letters, a locale such as `en_US.UTF-8` or an English name, in any letter case.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let text = text.trim_start_matches("<|").trim_end_matches("|>");
        let word = text.split(['-', '_', '(']).next()?.trim_end();
        let word =
            isolang::Language::from_639_3(word).and_then(|language| language.to_639_1()).unwrap_or(word);
        let word = ALIASES.iter().find(|alias| alias.1 == word).map_or(word, |alias| alias.0);
        Self::all().find(|language| word == language.code() || word == language.name())
    }

    /// The place of this language's token among the language tokens.
    pub fn index(self) -> usize {
        self.0.into()
    }

    pub fn code(self) -> &'static str {
        LANGUAGES[self.index()].0
    }

    pub fn name(self) -> &'static str {
        LANGUAGES[self.index()].1
    }
}

/// The characters in which Chinese is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Script {
    Simplified,
    Traditional,
}

impl Script {
    /// From a locale such as `zh-TW`. A script subtag counts for more than a region.
    pub fn of(locale: &str) -> Option<Self> {
        Language::parse(locale).filter(|language| matches!(language.code(), "zh" | "yue"))?;
        let locale = locale.to_lowercase();
        locale.split(|letter: char| !letter.is_alphabetic()).skip(1).find_map(|subtag| match subtag {
            "hans" | "simplified" | "cn" | "sg" | "my" => Some(Self::Simplified),
            "hant" | "traditional" | "tw" | "hk" | "mo" => Some(Self::Traditional),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_language_agree() {
        for text in ["en", "EN", "en-US", "en_US", "English", " en_GB.UTF-8 ", "English (US)", "<|en|>"] {
            assert_eq!(Language::parse(text), Some(Language::ENGLISH), "{text}");
        }
        for (text, code) in [
            ("zh-Hans-CN", "zh"),
            ("nb-NO", "no"),
            ("Haitian Creole", "ht"),
            ("DEU", "de"),
            ("ger", "de"),
            ("nob", "no"),
            ("jav", "jw"),
            ("haw", "haw"),
        ] {
            assert_eq!(Language::parse(text).unwrap().code(), code);
        }
        let scripts =
            ["zh_CN.UTF-8", "cmn-Hans-HK", "zh-TW", "Chinese (Traditional)", "zh", "en-HK"].map(Script::of);
        let simplified = Some(Script::Simplified);
        let traditional = Some(Script::Traditional);
        assert_eq!(scripts, [simplified, simplified, traditional, traditional, None, None]);
        for text in ["", "und", "klingon", "e", "en\0", "-en"] {
            assert_eq!(Language::parse(text), None, "{text:?}");
        }
    }
}
