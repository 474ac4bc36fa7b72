//! The small part of WebDAV that sccache needs from the cache server.
//!
//! sccache checks that a directory exists, and creates it, before it writes a value. The server's key-value
//! storage has no directories, so it claims that every directory exists.

use askama::Template;
use hyper::StatusCode;

use super::body::{Response, ResponseBody, empty_response};

/// The answer to `PROPFIND`.
#[derive(Template)]
#[template(
    ext = "xml",
    source = r#"<?xml version="1.0" encoding="utf-8"?>
<D:multistatus xmlns:D="DAV:"><D:response><D:href>{{ path }}</D:href><D:propstat>
<D:prop>
{%- if let Some(size) = size -%}
<D:resourcetype/><D:getcontentlength>{{ size }}</D:getcontentlength>
{%- else -%}
<D:resourcetype><D:collection/></D:resourcetype>
{%- endif -%}
<D:getlastmodified>Thu, 01 Jan 1970 00:00:01 GMT</D:getlastmodified></D:prop>
<D:status>HTTP/1.1 200 OK</D:status>
</D:propstat></D:response></D:multistatus>"#
)]
struct PropertiesXml<'a> {
    path: &'a str,
    size: Option<usize>,
}

/// Answers `PROPFIND`. `size` is the size of the value at `path`, or `None` if `path` is a directory.
pub(super) fn properties_response(path: &str, size: Option<usize>) -> Response {
    let xml = store_markup::render(&PropertiesXml { path, size });
    let mut response = ResponseBody::text(xml).into_response("application/xml; charset=utf-8");
    *response.status_mut() = StatusCode::MULTI_STATUS;
    response
}

/// Answers `MKCOL`, the request to create a directory.
pub(super) fn created_response() -> Response {
    let mut response = empty_response();
    *response.status_mut() = StatusCode::CREATED;
    response
}
