CREATE TABLE IF NOT EXISTS products (id integer PRIMARY KEY);
CREATE TABLE IF NOT EXISTS orders (
    id serial PRIMARY KEY,
    product integer NOT NULL REFERENCES products,
    state text NOT NULL DEFAULT 'new'
);
INSERT INTO products SELECT generate_series(1, 10000) ON CONFLICT DO NOTHING;
