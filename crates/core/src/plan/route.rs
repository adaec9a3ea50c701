//! Which of a worker's models does what for a request.

use std::collections::BTreeMap;
use std::sync::Arc;

use whisperq_model::{Capabilities, ModelRef, SpeechModel, Translation, Window};
use whisperq_protocol::language::Language;
use whisperq_protocol::names::ANY_MODEL;
use whisperq_protocol::{Error, Options, Task, quoted};

use super::prompt::{Prompt, PromptText};

/// One model's part in a request.
#[derive(Clone)]
pub struct Route {
    /// The settings of the model's windows, without samples. The languages are those that it may find.
    pub template: Window,
    pub name: String,
    /// The model tells languages by their sound, and writes the one that it is told.
    pub detects: bool,
    pub takes_prefix: bool,
    /// The languages that go to this model.
    pub writes: Vec<Language>,
    pub prompt: Prompt,
    /// What the model can do only in part.
    pub warnings: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Routes {
    /// At least one. The first gets the windows whose language is not known.
    pub all: Vec<Route>,
    /// The only language that the audio may be in, as far as the request says.
    pub given: Option<Language>,
    /// The worker has more models, which it loads when one is needed.
    pub has_more: bool,
}

impl Routes {
    /// `template` has what is the same for all models.
    pub fn new(
        options: &Options,
        models: &[Arc<dyn SpeechModel>],
        template: &Window,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let able = capable(options, &allowed(options, models, warnings))?;
        let mut writers = writers(options, &able, warnings)?;
        let possible: Vec<Language> = writers.values().flatten().copied().collect();
        let given = Some(possible[0]).filter(|_| possible.len() == 1);
        // A model that cannot tell languages by their sound gets a second opinion from the first that can.
        let detects = |model: &ModelRef| model.capabilities().detects_language;
        let mut chosen: Vec<_> = able.iter().filter(|model| writers.contains_key(&model.index())).collect();
        let needs_second = chosen.iter().any(|model| !detects(model));
        let second = able.iter().find(|model| needs_second && detects(model));
        chosen.extend(second.filter(|model| !writers.contains_key(&model.index())));
        // Beside a given language the models may then find any, to notice speech that is in another.
        let is_open = given.is_some() && needs_second;
        let prompt = PromptText::new(options);
        let route = |model: &ModelRef| {
            let mut languages = model.capabilities().languages.clone();
            languages.retain(|language| is_open || possible.contains(language));
            let template = Window { model: model.index(), languages, ..template.clone() };
            let writes = writers.remove(&model.index()).unwrap_or_default();
            Route { writes, ..Route::new(prompt.as_ref(), *model, template) }
        };
        let mut all: Vec<Route> = chosen.into_iter().map(route).collect();
        if let [only] = &mut all[..] {
            warnings.append(&mut only.warnings);
        }
        Ok(Self { all, given, has_more: false })
    }

    /// Whether these models can begin on the request as well as any more could.
    pub fn suffice(options: &Options, models: &[Arc<dyn SpeechModel>]) -> bool {
        let mut warnings = Vec::new();
        let able = capable(options, &allowed(options, models, &mut warnings));
        able.and_then(|able| writers(options, &able, &mut warnings)).is_ok() && warnings.is_empty()
    }

    /// The index of the route that writes a language, or of the first if none does.
    pub fn writer(&self, language: Option<Language>) -> usize {
        let Some(language) = language else { return 0 };
        let writes = self.all.iter().position(|route| route.writes.contains(&language));
        let knows = || self.all.iter().position(|route| route.template.languages.contains(&language));
        writes.or_else(knows).unwrap_or(0)
    }

    pub fn route(&self, language: Option<Language>) -> &Route {
        &self.all[self.writer(language)]
    }

    /// The index of the route that gives second opinions. With `has_more`, it is that of a route still to come.
    pub fn second(&self) -> Option<usize> {
        self.all.iter().position(|route| route.detects).or(self.has_more.then_some(self.all.len()))
    }
}

/// The model that the request names, or else all.
fn allowed<'a>(
    options: &Options,
    models: &'a [Arc<dyn SpeechModel>],
    warnings: &mut Vec<String>,
) -> Vec<ModelRef<'a>> {
    let all = || ModelRef::all(models);
    let name = options.model.as_deref().map(str::trim);
    let Some(name) = name.filter(|name| !name.is_empty()) else { return all().collect() };
    let is = |own: &str| own.trim_end_matches('/').eq_ignore_ascii_case(name.trim_end_matches('/'));
    let by_last_part =
        || all().find(|model| model.name().trim_end_matches('/').rsplit('/').next().is_some_and(is));
    if let Some(named) = all().find(|model| is(model.name())).or_else(by_last_part) {
        return vec![named];
    }
    if !is(ANY_MODEL) && !is("auto") {
        let names = names(&all().collect::<Vec<_>>());
        warnings.push(format!("`model` is {} and was ignored, because the pool has {names}", quoted(name)));
    }
    all().collect()
}

/// The models that take the task, with those first that are trained for it. There is at least one.
fn capable<'a>(options: &Options, allowed: &[ModelRef<'a>]) -> Result<Vec<ModelRef<'a>>, Error> {
    let translates = options.task == Some(Task::Translate);
    let translation = |model: &ModelRef| {
        if translates { model.capabilities().translation } else { Translation::Supported }
    };
    let mut able = allowed.to_vec();
    able.retain(|model| !matches!(translation(model), Translation::Unsupported(_)));
    if let ([], Translation::Unsupported(why)) = (&able[..], translation(&allowed[0])) {
        let name = allowed[0].name();
        return Err(Error::bad_request(format!("`task` is translate, but the model {name} {why}")));
    }
    able.sort_by_key(|model| translation(model) != Translation::Supported);
    Ok(able)
}

/// By model, the languages that it writes: each goes to the first that knows it. There is at least one.
fn writers(
    options: &Options,
    able: &[ModelRef],
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<usize, Vec<Language>>, Error> {
    let asked = options.possible_languages();
    let mut writers = BTreeMap::<usize, Vec<Language>>::new();
    for language in Language::all().filter(|language| asked.is_empty() || asked.contains(language)) {
        let writer = able.iter().find(|model| model.capabilities().languages.contains(&language));
        writer.into_iter().for_each(|model| writers.entry(model.index()).or_default().push(language));
    }
    let unknown = asked.iter().find(|language| writers.values().all(|known| !known.contains(language)));
    let problem = unknown.map(|language| match able {
        [_] => format!("the model {} does not know the language {:?}", names(able), language.code()),
        _ => format!("none of the models {} knows the language {:?}", names(able), language.code()),
    });
    match problem {
        Some(problem) if writers.is_empty() => return Err(Error::bad_request(problem)),
        problem => warnings.extend(problem),
    }
    Ok(writers)
}

fn names(models: &[ModelRef]) -> String {
    models.iter().map(|model| model.name()).collect::<Vec<_>>().join(", ")
}

impl Route {
    fn new(prompt: Option<&PromptText>, model: ModelRef, mut template: Window) -> Self {
        let name = model.name().to_owned();
        let Capabilities { detects_language: detects, takes_prefix, takes_temperature, translation, .. } =
            *model.capabilities();
        let mut warnings = Vec::new();
        if !takes_temperature && template.decoder.temperature > 0.0 {
            warnings.push(format!("`temperature` was ignored, because {name} takes none"));
        }
        let prompt =
            prompt.map(|prompt| Prompt::new(prompt, model, &mut template, &mut warnings)).unwrap_or_default();
        if let (Task::Translate, Translation::Untrained(why)) = (template.task, translation) {
            warnings.push(format!("`task` is translate, but {name} {why}"));
        }
        Self { template, name, detects, takes_prefix, writes: Vec::new(), prompt, warnings }
    }
}
