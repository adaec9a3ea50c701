//! A tree of keywords. A node is a prefix of their letters, in any case, and an edge is a token. So every way
//! to spell a keyword in tokens is a path, whichever the model prefers.

use std::collections::HashMap;

use super::vocab::Vocab;
use crate::TokenId;

pub type Node = usize;

/// A vocabulary's tokens by their letters, whatever the case.
pub struct Spellings {
    tokens: HashMap<Vec<char>, Vec<TokenId>>,
    longest: usize,
}

impl Spellings {
    pub fn new(vocab: &Vocab) -> Self {
        let mut tokens: HashMap<Vec<char>, Vec<TokenId>> = HashMap::new();
        for (token, text) in vocab.texts().filter(|(_, text)| !text.is_empty()) {
            tokens.entry(text.chars().map(folded).collect()).or_default().push(token);
        }
        Self { longest: tokens.keys().map(Vec::len).max().unwrap_or(0), tokens }
    }
}

pub struct Keywords {
    /// By node, in the order of their tokens.
    edges: Vec<Vec<(TokenId, Node)>>,
    /// By node: the keyword that ends there, with a space before it.
    ends: Vec<Option<String>>,
    unspellable: Vec<usize>,
}

impl Keywords {
    pub(super) const ROOT: Node = 0;

    pub(super) fn new(keywords: &[String], Spellings { tokens, longest }: &Spellings) -> Self {
        let mut tree = Self { edges: vec![Vec::new()], ends: vec![None], unspellable: Vec::new() };
        let mut children: HashMap<(Node, char), Node> = HashMap::new();
        for (index, keyword) in keywords.iter().enumerate() {
            let spelling: String = keyword.split_whitespace().flat_map(|word| [" ", word]).collect();
            let letters: Vec<char> = spelling.chars().map(folded).collect();
            if letters.is_empty() || !letters.chunks(1).all(|letter| tokens.contains_key(letter)) {
                tree.unspellable.push(index);
                continue;
            }
            let mut path = vec![Self::ROOT];
            for (at, letter) in letters.iter().enumerate() {
                let node = *children.entry((path[at], *letter)).or_insert(tree.edges.len());
                if node == tree.edges.len() {
                    tree.edges.push(Vec::new());
                    tree.ends.push(None);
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

    /// The places in the list of those with a character that the model cannot write. They are left out.
    pub fn unspellable(&self) -> &[usize] {
        &self.unspellable
    }

    pub(super) fn tokens(&self, node: Node) -> impl Iterator<Item = TokenId> {
        self.edges[node].iter().map(|(token, _)| *token)
    }

    pub(super) fn follow(&self, node: Node, token: TokenId) -> Option<Node> {
        let edges = &self.edges[node];
        edges.binary_search_by_key(&token, |(token, _)| *token).ok().map(|at| edges[at].1)
    }

    /// The keyword that ends at this node, with as many characters as the tokens that lead there.
    pub(super) fn ending(&self, node: Node) -> Option<&str> {
        self.ends[node].as_deref()
    }
}

/// One character for one, so that a keyword's own spelling can be laid over the tokens.
fn folded(letter: char) -> char {
    match letter {
        '’' => '\'',
        'ς' => 'σ',
        _ => letter.to_lowercase().next().unwrap_or(letter),
    }
}
