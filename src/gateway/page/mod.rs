//! The page at `/`. Its files are in this folder, and go into the binary as they are.

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};

/// Nothing comes from elsewhere, and no markup that got into the page could run.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";

pub async fn index() -> Response {
    served("text/html; charset=utf-8", include_str!("index.html"))
}

pub async fn file(Path(name): Path<String>) -> Response {
    match name.as_str() {
        "main.js" => served(SCRIPT, include_str!("main.js")),
        "api.js" => served(SCRIPT, include_str!("api.js")),
        "jobs.js" => served(SCRIPT, include_str!("jobs.js")),
        "microphone.js" => served(SCRIPT, include_str!("microphone.js")),
        "capture.js" => served(SCRIPT, include_str!("capture.js")),
        "transcript.js" => served(SCRIPT, include_str!("transcript.js")),
        "downloads.js" => served(SCRIPT, include_str!("downloads.js")),
        "style.css" => served("text/css; charset=utf-8", include_str!("style.css")),
        "icon.svg" => served("image/svg+xml", include_str!("icon.svg")),
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

fn served(media_type: &'static str, text: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // The scripts must be those of the gateway that is running now.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
