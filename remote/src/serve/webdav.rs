//! As much of WebDAV as sccache asks for. There are no folders, so each one exists.

use hyper::StatusCode;
use store_markup::escape;

use super::body::{Body, Response, done};

/// Of a value of this size, or else of a folder.
pub(super) fn properties(path: &str, size: Option<usize>) -> Response {
    let kind = size.map_or("<D:resourcetype><D:collection/></D:resourcetype>".into(), |size| {
        format!("<D:resourcetype/><D:getcontentlength>{size}</D:getcontentlength>")
    });
    let text = format!(
        r#"<?xml version="1.0" encoding="utf-8"?>
<D:multistatus xmlns:D="DAV:"><D:response><D:href>{}</D:href><D:propstat>
<D:prop>{kind}<D:getlastmodified>Thu, 01 Jan 1970 00:00:01 GMT</D:getlastmodified></D:prop>
<D:status>HTTP/1.1 200 OK</D:status>
</D:propstat></D:response></D:multistatus>
"#,
        escape(path)
    );
    with_status(
        Body::text(text).respond("application/xml; charset=utf-8"),
        StatusCode::MULTI_STATUS,
    )
}

pub(super) fn created() -> Response {
    with_status(done(), StatusCode::CREATED)
}

fn with_status(mut response: Response, status: StatusCode) -> Response {
    *response.status_mut() = status;
    response
}
