//! A chunked pool and its caches.
