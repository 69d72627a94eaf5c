package leaselock_test

import (
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/leaselock/leaselock"
)

func TestSafeNamesAreDistinctAndAccepted(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a")
		long := strings.Repeat("x", 254)
		for _, parts := range [][]string{
			{}, {""}, {"", ""}, {"Router-A"}, {"router-a"}, {"a/b"}, {"a-b"}, {"a", "b"}, {"ab"}, {"池"}, {"\xff"},
			{long}, {long + "y"},
		} {
			// All are held at once, so a collision would be refused.
			l := a.lockOn(leaselock.SafeName(parts...))
			held, err := l.TryAcquire(e.Context())
			must(e.T, err)
			e.Cleanup(func() { _ = l.Release(held) })
		}
	})
}

func FuzzSafeName(f *testing.F) {
	f.Add("a", "b", "a-b", "")
	f.Add("Router-A", "", "router-a", "")
	f.Add(strings.Repeat("a", 29)+"/b", "\xff", "-", ".")
	f.Fuzz(func(t *testing.T, a, b, c, d string) {
		inputs := [][]string{{a}, {a, b}, {a + b}, {c, d}}
		for _, one := range inputs {
			name := leaselock.SafeName(one...)
			if problems := validation.IsDNS1123Label(name); len(problems) > 0 {
				t.Fatalf("SafeName(%q) = %q: %s", one, name, problems)
			}
			for _, other := range inputs {
				if (name == leaselock.SafeName(other...)) != slices.Equal(one, other) {
					t.Fatalf("SafeName(%q) against SafeName(%q): %q", one, other, name)
				}
			}
		}
	})
}
