package store

import (
	"hash/maphash"
	"sync/atomic"
)

// rights remembers which verbs have worked in which namespace. It is a fixed table: a collision only has a
// true refusal doubted for a moment.
type rights [256]atomic.Bool

var rightsSeed = maphash.MakeSeed()

func (r *rights) entry(namespace string, v verb) *atomic.Bool {
	return &r[(maphash.String(rightsSeed, namespace)+uint64(v))%uint64(len(r))]
}

func (r *rights) worked(namespace string, v verb) {
	if e := r.entry(namespace, v); !e.Load() {
		e.Store(true)
	}
}

// HasWorked reports whether the verb of a denied request has worked before in this namespace. Such a denial
// is likely to pass: a restarted server refuses everyone until it has loaded the roles.
func (s *Store) HasWorked(namespace string, denial error) bool {
	e := asError(denial)
	return e != nil && s.rights.entry(namespace, e.verb).Load()
}

// Believe accepts a denial that has lasted, so that the next one like it is reported at once.
func (s *Store) Believe(namespace string, denial error) {
	if e := asError(denial); e != nil {
		s.rights.entry(namespace, e.verb).Store(false)
	}
}
