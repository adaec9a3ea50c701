//! The search for one window's tokens, as a state machine over the joint network's scores.
//!
//! Without keywords the search is greedy, and has one path. With them, a path may also branch off along the tree of
//! keywords, where each letter earns a bonus. Such a branch ends unless it spells a whole keyword up to the
//! end of a word, so the text differs from the greedy one only by keywords and by what follows from them.

use std::sync::Arc;

use whisperq_model::TokenId;

use super::model::Model;
use super::model::keywords::{Keywords, Node};
use super::network::Scores;

/// A path ends when it is `BEAM` behind the best, or is not among the best `MAX_PATHS`.
const BEAM: f32 = 10.0;
pub const MAX_PATHS: usize = 6;
const MAX_BRANCHES: usize = 3;
/// Reported for a token that the model did not choose itself. The model's figure would say that the word is wrong.
const FORCED_PROBABILITY: f32 = 0.5;

#[derive(Clone)]
pub struct Emission {
    pub token: TokenId,
    pub text: Arc<str>,
    pub frame: usize,
    /// In frames.
    pub duration: usize,
    pub probability: f32,
}

/// `S` is the prediction network's state.
#[derive(Clone)]
pub struct Path<S> {
    pub state: S,
    /// The last token, until `state` has taken it in.
    pub unfed: Option<TokenId>,
    pub frame: usize,
    /// Tokens emitted at this frame.
    symbols: usize,
    emissions: Vec<Emission>,
    /// The log probability, and the bonuses of whole keywords.
    score: f32,
    prefix: Option<Prefix>,
}

/// The start of a keyword, at the end of a path.
#[derive(Clone, Copy)]
struct Prefix {
    node: Node,
    first_emission: usize,
    bonus: f32,
    /// The prefix holds a token that was not the likeliest.
    forced: bool,
}

pub struct Search<'a, S> {
    model: &'a Model,
    keywords: Option<&'a Keywords>,
    frames: usize,
    /// At least one path is not forced.
    paths: Vec<Path<S>>,
}

impl<'a, S: Clone> Search<'a, S> {
    pub fn new(model: &'a Model, keywords: Option<&'a Keywords>, frames: usize, state: S) -> Self {
        let unfed = Some(model.vocab.blank());
        let path =
            Path { state, unfed, frame: 0, symbols: 0, emissions: Vec::new(), score: 0.0, prefix: None };
        Self { model, keywords, frames, paths: vec![path] }
    }

    pub fn paths(&self) -> &[Path<S>] {
        &self.paths
    }

    /// The paths that need scores next: those that are furthest behind. There are none when the search is done.
    pub fn due(&mut self) -> impl Iterator<Item = &mut Path<S>> {
        let frame = self.frame();
        self.paths.iter_mut().filter(move |path| Some(path.frame) == frame)
    }

    fn frame(&self) -> Option<usize> {
        self.paths.iter().map(|path| path.frame).min().filter(|frame| *frame < self.frames)
    }

    /// Takes one of `scores` for each path that is `due`.
    pub fn advance(&mut self, scores: impl Iterator<Item = Scores>) {
        let Some(frame) = self.frame() else { return };
        let due: Vec<Path<S>> = self.paths.extract_if(.., |path| path.frame == frame).collect();
        for (path, scores) in due.into_iter().zip(scores) {
            self.expand(path, scores);
        }
        if self.paths.len() > 1 {
            self.prune();
        }
    }

    pub fn finish(self) -> Vec<Emission> {
        let whole = self.paths.into_iter().filter_map(|mut path| {
            self.keywords.into_iter().for_each(|keywords| path.complete_keyword(keywords));
            (!path.is_forced()).then_some(path)
        });
        whole.max_by(|a, b| a.score.total_cmp(&b.score)).map_or_else(Vec::new, |path| path.emissions)
    }

    fn expand(&mut self, path: Path<S>, scores: Scores) {
        let best = scores.token;
        let duration = self.model.config.durations[scores.duration];
        if let Some(keywords) = self.keywords {
            let logprob = |token: TokenId| scores.logprobs[token as usize];
            let ongoing = path.prefix.map(|prefix| prefix.node);
            let may_begin = !path.is_forced() || ongoing.and_then(|node| keywords.ending(node)).is_some();
            let nodes = ongoing.into_iter().chain(may_begin.then_some(Keywords::ROOT));
            let biased_score = |&(token, node): &(TokenId, Node)| {
                (logprob(token) - scores.logprob + keywords.bonus(node, self.model.vocab.text(token)), token)
            };
            let branches = nodes.flat_map(|node| keywords.edges(node)).filter(|(token, _)| *token != best);
            let mut branches: Vec<_> = branches.map(biased_score).filter(|it| it.0 > -BEAM).collect();
            branches.sort_by(|a, b| b.0.total_cmp(&a.0));
            for (_, token) in branches.into_iter().take(MAX_BRANCHES) {
                self.extend(path.clone(), token, logprob(token), duration, true);
            }
        }
        self.extend(path, best, scores.logprob, duration, false);
    }

    fn extend(&mut self, mut path: Path<S>, token: TokenId, logprob: f32, duration: usize, forced: bool) {
        let Model { vocab, config, .. } = self.model;
        path.score += logprob;
        if token != vocab.blank() {
            let text = vocab.text(token).clone();
            if self.keywords.is_some_and(|keywords| !path.follow(keywords, token, &text, forced)) {
                return;
            }
            let probability = logprob.exp().max(if forced { FORCED_PROBABILITY } else { 0.0 });
            path.emissions.push(Emission { token, text, frame: path.frame, duration, probability });
            path.unfed = Some(token);
            path.symbols += 1;
        }
        if duration > 0 || token == vocab.blank() || path.symbols >= config.max_symbols_per_step {
            path.frame += duration.max(1);
            path.symbols = 0;
        }
        self.paths.push(path);
    }

    /// Keeps only the best of the paths that share a frame, a last token and a place in the keywords.
    fn prune(&mut self) {
        self.paths.sort_by(|a, b| b.biased_score().total_cmp(&a.biased_score()));
        let floor = self.paths.first().map_or(0.0, Path::biased_score) - BEAM;
        let mut seen = Vec::new();
        let mut has_free_path = false;
        self.paths.retain(|path| {
            let last = path.emissions.last().map(|emission| emission.token);
            let key = (path.frame, last, path.prefix.map(|prefix| (prefix.node, prefix.forced)));
            let is_first_free = !path.is_forced() && !std::mem::replace(&mut has_free_path, true);
            let stays = is_first_free
                || (seen.len() < MAX_PATHS && path.biased_score() > floor && !seen.contains(&key));
            seen.extend(stays.then_some(key));
            stays
        });
    }
}

impl<S> Path<S> {
    fn is_forced(&self) -> bool {
        self.prefix.is_some_and(|prefix| prefix.forced)
    }

    fn biased_score(&self) -> f32 {
        self.score + self.prefix.map_or(0.0, |prefix| prefix.bonus)
    }

    /// Moves along the tree by a token that is about to be emitted. Returns whether the path goes on.
    fn follow(&mut self, keywords: &Keywords, token: TokenId, text: &str, forced: bool) -> bool {
        if !text.starts_with(char::is_alphanumeric) {
            self.complete_keyword(keywords);
        }
        let step = |prefix: Prefix| {
            let node = keywords.follow(prefix.node, token)?;
            let bonus = prefix.bonus + keywords.bonus(node, text);
            Some(Prefix { node, bonus, forced: prefix.forced || forced, ..prefix })
        };
        let continued = self.prefix.and_then(step);
        if continued.is_none() && self.is_forced() {
            return false;
        }
        let empty =
            Prefix { node: Keywords::ROOT, first_emission: self.emissions.len(), bonus: 0.0, forced: false };
        self.prefix = continued.or_else(|| step(empty));
        true
    }

    /// Banks the bonus of a keyword that ends with this word. A longer keyword may still follow on.
    fn complete_keyword(&mut self, keywords: &Keywords) {
        let Some(prefix) = &mut self.prefix else { return };
        let Some(keyword) = keywords.ending(prefix.node) else { return };
        self.score += std::mem::take(&mut prefix.bonus);
        // What the model wrote by itself keeps its case, or "US" and "Will" would take over common words.
        let has_own_case = keyword.chars().count() > 4 && keyword.chars().skip(2).any(char::is_uppercase);
        if std::mem::take(&mut prefix.forced) || has_own_case {
            respell(&mut self.emissions[prefix.first_emission..], keyword);
        }
    }
}

/// A keyword in lower case keeps the capital that opens a sentence.
fn respell(emissions: &mut [Emission], keyword: &str) {
    let keeps_capital = !keyword.contains(char::is_uppercase);
    let mut letters = keyword.chars().enumerate();
    for emission in emissions {
        let choose = |(written, (at, given)): (char, (usize, char))| {
            if at == 1 && keeps_capital { written } else { given }
        };
        emission.text = emission.text.chars().zip(&mut letters).map(choose).collect::<String>().into();
    }
}
