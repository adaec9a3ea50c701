//! A tree of keywords. A node is a prefix of their letters, in any case, and an edge is a token. So every way
//! to spell a keyword in tokens is a path, whichever the model prefers.

use std::collections::HashMap;

use whisperq_model::{KeywordSearch, TokenId};

use super::vocab::Vocab;

pub type Node = usize;

/// The bonus for each letter of a keyword, in natural logarithms of probability.
const BONUS: f32 = 1.25;
/// The same for a hint. A hint may be a common word, which must not replace one that the model is sure of.
const HINT_BONUS: f32 = 0.6;
/// The commonest words take fewer tokens than this, and are no hints.
const MIN_HINT_TOKENS: usize = 3;

/// A vocabulary's tokens by their letters, whatever the case.
pub struct Spellings {
    tokens: HashMap<Vec<char>, Vec<TokenId>>,
    longest: usize,
}

impl Spellings {
    pub fn new(vocab: &Vocab) -> Self {
        let mut tokens: HashMap<Vec<char>, Vec<TokenId>> = HashMap::new();
        for (token, text) in vocab.texts().filter(|(_, text)| !text.is_empty()) {
            tokens.entry(text.chars().map(fold_case).collect()).or_default().push(token);
        }
        Self { longest: tokens.keys().map(Vec::len).max().unwrap_or(0), tokens }
    }

    /// The fewest tokens that spell these letters, if any do.
    fn length(&self, letters: &[char]) -> Option<usize> {
        let mut fewest = vec![Some(0)];
        for end in 1..=letters.len() {
            let starts = end.saturating_sub(self.longest)..end;
            let spelled = starts.filter(|start| self.tokens.contains_key(&letters[*start..end]));
            fewest.push(spelled.filter_map(|start| Some(fewest[start]? + 1)).min());
        }
        fewest[letters.len()]
    }
}

pub struct Keywords {
    /// Each node's edges, in the order of their tokens.
    edges: Vec<Vec<(TokenId, Node)>>,
    /// By node: the keyword that ends there, with a space before it.
    ends: Vec<Option<String>>,
    /// By node: the bonus of the strongest keyword that passes through it.
    bonuses: Vec<f32>,
    unspellable: Vec<usize>,
}

impl Keywords {
    pub const ROOT: Node = 0;

    pub fn new(keywords: &[String], hints: &[String], spellings: &Spellings) -> Self {
        let Spellings { tokens, longest } = spellings;
        let mut tree =
            Self { edges: vec![Vec::new()], ends: vec![None], bonuses: vec![0.0], unspellable: Vec::new() };
        let mut children: HashMap<(Node, char), Node> = HashMap::new();
        for (index, keyword) in keywords.iter().chain(hints).enumerate() {
            let spelling: String = keyword.split_whitespace().flat_map(|word| [" ", word]).collect();
            let letters: Vec<char> = spelling.chars().map(fold_case).collect();
            let is_hint = index >= keywords.len();
            let Some(length) = spellings.length(&letters).filter(|length| *length > 0) else {
                tree.unspellable.extend((!is_hint).then_some(index));
                continue;
            };
            if is_hint && length < MIN_HINT_TOKENS {
                continue;
            }
            let mut path = vec![Self::ROOT];
            for (at, letter) in letters.iter().enumerate() {
                let node = *children.entry((path[at], *letter)).or_insert(tree.edges.len());
                if node == tree.edges.len() {
                    tree.edges.push(Vec::new());
                    tree.ends.push(None);
                    tree.bonuses.push(if is_hint { HINT_BONUS } else { BONUS });
                    for from in (at + 1).saturating_sub(*longest)..=at {
                        let spelled = tokens.get(&letters[from..=at]).into_iter().flatten();
                        tree.edges[path[from]].extend(spelled.map(|token| (*token, node)));
                    }
                }
                path.push(node);
            }
            tree.ends[path[letters.len()]].get_or_insert(spelling);
        }
        tree.edges.iter_mut().for_each(|edges| edges.sort_unstable());
        tree
    }

    /// The tokens that lead on from a node, each with the node that it leads to.
    pub fn edges(&self, node: Node) -> &[(TokenId, Node)] {
        &self.edges[node]
    }

    /// The bonus for the text of a token that leads to this node.
    pub fn bonus(&self, node: Node, text: &str) -> f32 {
        self.bonuses[node] * text.chars().filter(|letter| letter.is_alphanumeric()).count() as f32
    }

    pub fn follow(&self, node: Node, token: TokenId) -> Option<Node> {
        let edges = &self.edges[node];
        edges.binary_search_by_key(&token, |(token, _)| *token).ok().map(|at| edges[at].1)
    }

    /// The keyword that ends at this node, with as many characters as the tokens that lead there.
    pub fn ending(&self, node: Node) -> Option<&str> {
        self.ends[node].as_deref()
    }
}

impl KeywordSearch for Keywords {
    fn unspellable(&self) -> &[usize] {
        &self.unspellable
    }
}

/// Maps one character to one, so that a keyword's own spelling can be laid over the tokens.
fn fold_case(letter: char) -> char {
    match letter {
        '’' => '\'',
        'ς' => 'σ',
        _ => letter.to_lowercase().next().unwrap_or(letter),
    }
}
