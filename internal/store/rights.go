package store

// maxRights bounds the memory for rights. Forgetting one only has a denial believed at once.
const maxRights = 1024

// A right is a verb that has worked in a namespace.
type right struct {
	namespace string
	verb      verb
}

func (s *Store) worked(namespace string, v verb) { s.rights.Add(right{namespace, v}, true) }

func (s *Store) hasWorked(namespace string, v verb) bool {
	_, ok := s.rights.Get(right{namespace, v})
	return ok
}

// HasWorked reports whether the verb of a denied request has worked before in this namespace. Such a denial
// is likely to pass: a restarted server refuses everyone until it has loaded the roles.
func (s *Store) HasWorked(namespace string, denial error) bool {
	e := asError(denial)
	return e != nil && s.hasWorked(namespace, e.verb)
}

// Believe accepts a denial that has lasted, so that the next one like it is reported at once.
func (s *Store) Believe(namespace string, denial error) {
	if e := asError(denial); e != nil {
		s.rights.Remove(right{namespace, e.verb})
	}
}
