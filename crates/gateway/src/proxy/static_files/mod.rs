//! The static file stage. Its file I/O blocks the worker, as it does in nginx.

mod body;
mod open;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use rustc_hash::FxHashSet;
use seawall_policy::Time;
use seawall_policy::cache::{ConditionalResult, evaluate_preconditions};
use seawall_policy::content_coding::{self, ContentCoding};
use seawall_policy::refusal::Refusal;
use seawall_wire::headers::iter_list_items;

pub(crate) use body::FileBody;
use open::{OpenFile, is_hidden, open_in_root};

use super::cache::response::is_conditional_or_range;
use super::compression::ContentId;
use super::conditional::apply_selection;
use super::{ProxyResult, RequestContext, ResponseBody, require};
use crate::config::path;
use crate::runtime_config::{PathRewrite, StaticFiles, build_redirect};

const INDEX_FILE: &str = "index.html";

/// A body up to this size is read at once, and sent in one write with its head.
const MAX_BUFFERED_BYTES: usize = 16 * 1024;

/// How long the absence of a precompressed variant is remembered, and for how many files.
const MISSING_VARIANT_TTL: Duration = Duration::from_secs(1);
const MAX_MISSING_VARIANT_COUNT: usize = 4096;

thread_local! {
    /// When the set expires, and each inode with a coding that it has no variant for.
    static MISSING_VARIANTS: RefCell<(Time, FxHashSet<(u64, ContentCoding)>)> = RefCell::default();
}

pub(super) fn serve_file(context: &mut RequestContext, settings: &StaticFiles) -> ProxyResult {
    if !matches!(context.head.method, Method::GET | Method::HEAD) {
        context.add_response_header(header::ALLOW, "GET, HEAD");
        return Err(Refusal::MethodNotAllowed);
    }
    let target = settings.path_rewrite.apply(&context.head)?;
    let mut path = resolve_path(&settings.root, target.split('?').next().unwrap_or_default())?;
    let open = |path: &Path| open_file(context, &settings.root, path);
    let mut found = open(&path)?;
    if found.as_ref().is_some_and(|found| found.metadata.is_dir()) {
        path.push(INDEX_FILE);
        found = open(&path)?;
        // The page's relative links need the slash, but with it an exact path would not match.
        let is_exact = matches!(settings.path_rewrite, PathRewrite::WholePath { regex: None, .. });
        if found.is_some() && !is_exact && !context.head.uri.path().ends_with('/') {
            return redirect_to_directory(context);
        }
    }
    let mut found = found.filter(|found| found.metadata.is_file());
    if let (None, Some(fallback)) = (&found, &settings.fallback) {
        path = settings.root.join(fallback);
        found = open(&path)?.filter(|found| found.metadata.is_file());
    }
    build_response(context, settings, &path, found.ok_or(Refusal::NoFile)?)
}

/// Whether `url_path` has a name that is never served.
pub(crate) fn has_hidden_segment(url_path: &str) -> bool {
    path::decode_segments(url_path).any(|segment| is_hidden(&segment))
}

/// Appends the decoded segments of `url_path` to `root`. None may be hidden or have a separator.
fn resolve_path(root: &Path, url_path: &str) -> Result<PathBuf, Refusal> {
    let mut path = PathBuf::with_capacity(root.as_os_str().len() + url_path.len() + 16);
    path.push(root);
    for segment in path::decode_segments(url_path) {
        require(
            !is_hidden(&segment) && !segment.iter().any(|byte| b"/\\\0".contains(byte)),
            Refusal::NoFile,
        )?;
        path.push(OsStr::from_bytes(&segment));
    }
    Ok(path)
}

fn open_file(
    context: &RequestContext,
    root: &Path,
    path: &Path,
) -> Result<Option<OpenFile>, Refusal> {
    match open_in_root(root, path) {
        Ok(found) => Ok(Some(found)),
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => Ok(None),
            _ => Err(report_error(context, path, &error)),
        },
    }
}

fn report_error(context: &RequestContext, path: &Path, error: &io::Error) -> Refusal {
    context
        .worker_context
        .stores
        .warning_throttle
        .warn(format_args!("cannot read {path:?}: {error}"));
    let is_permanent = error.kind() == ErrorKind::PermissionDenied
        || [rustix::io::Errno::LOOP, rustix::io::Errno::NXIO]
            .map(|errno| Some(errno.raw_os_error()))
            .contains(&error.raw_os_error());
    if is_permanent { Refusal::NoFile } else { Refusal::FileUnavailable }
}

fn redirect_to_directory(context: &RequestContext) -> ProxyResult {
    let uri = &context.head.uri;
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let location = format!("/{}/{query}", uri.path().trim_start_matches(['/', '\\']));
    let location = location.try_into().or(Err(Refusal::AmbiguousPath))?;
    Ok(build_redirect(StatusCode::MOVED_PERMANENTLY, location).map(Into::into))
}

fn build_response(
    context: &RequestContext,
    settings: &StaticFiles,
    path: &Path,
    mut found: OpenFile,
) -> ProxyResult {
    let request = &context.head.headers;
    let mut headers = seawall_wire::take_recycled_headers();
    let content_type = get_content_type(path);
    if content_coding::is_compressible(content_type.as_bytes()) {
        headers.insert(header::VARY, const { HeaderValue::from_static("Accept-Encoding") });
        if let Some((coding, variant)) =
            find_variant(context, &settings.root, path, &found.metadata)
        {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding.label()));
            found = variant;
        }
    }
    // A page names the current versions of the other files, so a browser must not guess its lifetime.
    let cache_control =
        match (content_type.as_bytes().starts_with(b"text/html"), settings.is_private) {
            (true, true) => Some("private, no-cache"),
            (true, false) => Some("no-cache"),
            (false, true) => Some("private"),
            (false, false) => None,
        };
    if let Some(value) = cache_control {
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static(value));
    }
    headers.insert(header::CONTENT_TYPE, content_type);
    headers.insert(header::ACCEPT_RANGES, const { HeaderValue::from_static("bytes") });
    add_validators(&mut headers, &found.metadata);

    let length = found.metadata.len() as usize;
    let mut response = Response::new(ResponseBody::from(Bytes::new()));
    let mut selection = ConditionalResult::Full;
    let is_precondition = |name| matches!(name, &header::IF_MATCH | &header::IF_UNMODIFIED_SINCE);
    if request.keys().any(|name| is_conditional_or_range(name) || is_precondition(name)) {
        if has_failed_precondition(request, &headers) {
            *response.status_mut() = StatusCode::PRECONDITION_FAILED;
            return Ok(response);
        }
        selection = evaluate_preconditions(request, StatusCode::OK, &headers, length);
    }
    let (status, range) = apply_selection(selection, StatusCode::OK, &mut headers, length);
    if context.get_route().is_some_and(|route| route.compresses_responses) {
        response.extensions_mut().insert(identify_content(&found.metadata));
    }
    match range {
        Some(range) if context.head.method == Method::HEAD => {
            headers.insert(header::CONTENT_LENGTH, range.len().into());
        }
        Some(range) if range.len() <= MAX_BUFFERED_BYTES => {
            let chunk = FileBody::new(found.file, range).read_chunk();
            *response.body_mut() =
                chunk.map_err(|error| report_error(context, path, &error))?.into();
        }
        Some(range) => {
            let has_descriptor =
                context.worker_context.descriptor_budget.allows_client(&found.file);
            require(has_descriptor, Refusal::FileUnavailable)?;
            *response.body_mut() = ResponseBody::File(FileBody::new(found.file, range));
        }
        None => drop(headers.remove(header::CONTENT_ENCODING)),
    }
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    Ok(response)
}

fn get_content_type(path: &Path) -> HeaderValue {
    match mime_guess::from_path(path).first_raw().unwrap_or("application/octet-stream") {
        // These have no other way to declare their encoding.
        media_type @ ("text/plain" | "text/markdown") => {
            format!("{media_type}; charset=utf-8").try_into().expect("a media type is ASCII text")
        }
        media_type => HeaderValue::from_static(media_type),
    }
}

/// Finds a file such as `app.js.br` that the client accepts, and that is not older than `original`.
fn find_variant(
    context: &RequestContext,
    root: &Path,
    path: &Path,
    original: &Metadata,
) -> Option<(ContentCoding, OpenFile)> {
    let mut codings = content_coding::list_accepted(&context.head.headers).peekable();
    codings.peek()?;
    MISSING_VARIANTS.with_borrow_mut(|(expires_at, missing)| {
        if context.now >= *expires_at || missing.len() >= MAX_MISSING_VARIANT_COUNT {
            *expires_at = context.now + MISSING_VARIANT_TTL;
            missing.clear();
        }
        codings.find_map(|coding| {
            if missing.contains(&(original.ino(), coding)) {
                return None;
            }
            let variant =
                open_in_root(root, &path.with_added_extension(coding.get_file_extension())).ok();
            let is_current = |variant: &OpenFile| {
                variant.metadata.is_file() && variant.metadata.mtime() >= original.mtime()
            };
            let variant = variant.filter(is_current);
            if variant.is_none() {
                missing.insert((original.ino(), coding));
            }
            Some((coding, variant?))
        })
    })
}

/// The tag has no inode number, so that the gateways of a fleet agree on it.
fn add_validators(headers: &mut HeaderMap, metadata: &Metadata) {
    const MAX_DATE_SECONDS: i64 = 253_402_300_799;
    let tag =
        format!("\"{:x}-{:x}-{:x}\"", metadata.mtime(), metadata.mtime_nsec(), metadata.len());
    let modified_at =
        UNIX_EPOCH + Duration::from_secs(metadata.mtime().clamp(0, MAX_DATE_SECONDS) as u64);
    for (name, text) in
        [(header::ETAG, tag), (header::LAST_MODIFIED, httpdate::fmt_http_date(modified_at))]
    {
        headers.insert(name, text.try_into().expect("a validator is ASCII text"));
    }
}

/// Evaluates `If-Match` and `If-Unmodified-Since` (RFC 9110, 13.2.2).
fn has_failed_precondition(request: &HeaderMap, response: &HeaderMap) -> bool {
    if request.contains_key(header::IF_MATCH) {
        let mut tags = iter_list_items(request, header::IF_MATCH);
        return !tags.any(|tag| tag == b"*" || tag == response[header::ETAG].as_bytes());
    }
    let parse_date = |value: &HeaderValue| httpdate::parse_http_date(value.to_str().ok()?).ok();
    let limit = request.get(header::IF_UNMODIFIED_SINCE).and_then(parse_date);
    limit.is_some() && parse_date(&response[header::LAST_MODIFIED]) > limit
}

/// Unlike the modification time, the change time cannot be set back.
fn identify_content(metadata: &Metadata) -> ContentId {
    let times = [metadata.ctime(), metadata.ctime_nsec()].map(i64::cast_unsigned);
    let numbers = [metadata.dev(), metadata.ino(), metadata.len()].into_iter().chain(times);
    ContentId(numbers.flat_map(u64::to_le_bytes).collect())
}
