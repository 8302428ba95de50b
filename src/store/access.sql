-- Times are microseconds since 1970.
CREATE TABLE tokens (
    -- Never used again, since the audit record names them.
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sha256 BLOB NOT NULL,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    -- Of a browser's session: the token that signed it in.
    parent INTEGER,
    created INTEGER NOT NULL,
    expires INTEGER,
    revoked INTEGER
);
CREATE INDEX sessions ON tokens (parent) WHERE parent IS NOT NULL;

CREATE TABLE audit (
    number INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    user TEXT NOT NULL,
    token INTEGER NOT NULL,
    address TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    is_routine INTEGER NOT NULL
);
CREATE INDEX audit_of_admins ON audit (number) WHERE NOT is_routine;
