package leaselocktest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/leaselocktest"
)

var key = types.NamespacedName{Name: "pool"}

func nothing(context.Context) error { return nil }

func want(t *testing.T, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got the error %v, want %v", err, target)
	}
}

func newLock(t *testing.T, c *leaselock.Client, opts ...leaselock.Option) *leaselock.Lock {
	t.Helper()
	l, err := c.NewLock(key, opts...)
	want(t, err, nil)
	return l
}

// bothWays runs test in real time, and in a bubble, where it must take no time at all.
func bothWays(t *testing.T, test func(*testing.T, *leaselocktest.Cluster)) {
	t.Helper()
	test(t, leaselocktest.New(t))
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		test(t, leaselocktest.New(t))
		if time.Since(start) != 0 {
			t.Errorf("it waited for %v", time.Since(start))
		}
	})
}

func TestHoldKeepsEveryKindOut(t *testing.T) {
	bothWays(t, func(t *testing.T, cluster *leaselocktest.Cluster) {
		c, release := cluster.Client(), cluster.Hold(key)
		reader, err := c.NewReadLock(key)
		want(t, err, nil)
		want(t, leaselock.TryDo(t.Context(), newLock(t, c), nothing), leaselock.ErrHeld)
		want(t, leaselock.TryDo(t.Context(), reader, nothing), leaselock.ErrHeld)
		_, err = c.Claim(t.Context(), key, "a", leaselock.WithoutExpiry(), leaselock.WithLimit(2))
		want(t, err, leaselock.ErrHeld)
		served := make(chan error)
		go func() { served <- leaselock.Do(t.Context(), reader, nothing) }()
		release()
		release()
		want(t, <-served, nil)
	})
}

func TestLoseHasEndedEveryHoldOnReturn(t *testing.T) {
	bothWays(t, func(t *testing.T, cluster *leaselocktest.Cluster) {
		first, firstErr := cluster.Client().NewReadLock(key)
		second, secondErr := cluster.Client().NewReadLock(key)
		want(t, errors.Join(firstErr, secondErr), nil)
		want(t, leaselock.Do(t.Context(), first, func(one context.Context) error {
			return leaselock.Do(t.Context(), second, func(two context.Context) error {
				cluster.Lose(key)
				want(t, context.Cause(one), leaselock.ErrLost)
				want(t, context.Cause(two), leaselock.ErrLost)
				want(t, leaselock.TryDo(t.Context(), newLock(t, cluster.Client()), nothing), nil)
				return nil
			})
		}), leaselock.ErrLost)
	})
}

func TestFailFailsEveryRequestAtOnce(t *testing.T) {
	bothWays(t, func(t *testing.T, cluster *leaselocktest.Cluster) {
		down, l := apierrors.NewServiceUnavailable("down"), newLock(t, cluster.Client())
		held, err := l.Acquire(t.Context())
		want(t, err, nil)
		waiter, waited := newLock(t, cluster.Client()), make(chan error)
		go func() { waited <- leaselock.Do(t.Context(), waiter, nothing) }()
		restore := cluster.Fail(down)
		want(t, <-waited, down)
		want(t, l.Renew(held), down)
		want(t, l.Release(held), down)
		restore()
		want(t, leaselock.TryDo(t.Context(), l, nothing), nil)
	})
}

func TestTokensRiseEvenAfterADelete(t *testing.T) {
	bothWays(t, func(t *testing.T, cluster *leaselocktest.Cluster) {
		var last int64
		for range 3 {
			want(t, leaselock.Do(t.Context(), newLock(t, cluster.Client(), leaselock.WithDeleteOnRelease()),
				func(ctx context.Context) error {
					token, _ := leaselock.Token(ctx)
					if token <= last {
						return fmt.Errorf("the token %d follows %d", token, last)
					}
					last = token
					return nil
				}), nil)
		}
	})
}

// recorder is a testing.TB of another framework's, as Ginkgo has. It has only the methods that all of them do.
type recorder struct {
	testing.TB
	failures []string
	cleanUp  func()
}

func (r *recorder) Helper()          {}
func (r *recorder) Cleanup(f func()) { r.cleanUp = f }

func (r *recorder) Errorf(format string, args ...any) {
	r.failures = append(r.failures, fmt.Sprintf(format, args...))
}

func (r *recorder) Fatalf(format string, args ...any) { r.Errorf(format, args...); panic(r) }
func (r *recorder) Fatal(args ...any)                 { r.Fatalf("%s", fmt.Sprint(args...)) }

func TestMisuseFailsTheTestAndNamesTheFix(t *testing.T) {
	for fix, misuse := range map[string]func(*testing.T, *leaselocktest.Cluster){
		"default/pool was not released": func(t *testing.T, c *leaselocktest.Cluster) {
			_, _ = newLock(t, c.Client()).Acquire(t.Context())
		},
		"release that first": func(_ *testing.T, c *leaselocktest.Cluster) {
			c.Hold(key)
			c.Hold(key)
		},
		"inside the critical section": func(_ *testing.T, c *leaselocktest.Cluster) { c.Lose(key) },
		"SafeName": func(_ *testing.T, c *leaselocktest.Cluster) {
			c.Hold(types.NamespacedName{Name: "A"})
		},
		"the error is nil": func(_ *testing.T, c *leaselocktest.Cluster) { c.Fail(nil) },
		"WithTTL":          func(_ *testing.T, c *leaselocktest.Cluster) { c.Client(leaselock.WithTTL(0)) },
	} {
		synctest.Test(t, func(t *testing.T) {
			r := &recorder{}
			func() {
				defer func() { _ = recover() }()
				misuse(t, leaselocktest.New(r))
			}()
			r.cleanUp()
			if len(r.failures) != 1 || !strings.Contains(r.failures[0], fix) {
				t.Errorf("the failures are %q, want one that says %q", r.failures, fix)
			}
		})
	}
}

func ExampleHeld() {
	ctx := leaselocktest.Held(context.Background(), 7) // What a mock Locker's Acquire returns.
	token, _ := leaselock.Token(ctx)
	fmt.Println(token, leaselock.Depth(ctx), leaselock.Depth(leaselocktest.Held(ctx, 7)))
	// Output: 7 1 2
}

func TestHoldCannotBeTakenOver(t *testing.T) {
	cluster, key := leaselocktest.New(t), types.NamespacedName{Name: "pool"}
	cluster.Hold(key)
	for _, holder := range []string{"machine", "rival"} {
		_, err := cluster.Client().Claim(t.Context(), key, holder, leaselock.WithoutExpiry(),
			leaselock.WithTakeoverIf(func(context.Context, leaselock.Status) (bool, error) { return true, nil }))
		if !errors.Is(err, leaselock.ErrHeld) {
			t.Errorf("a Claim by %q got %v, want ErrHeld", holder, err)
		}
	}
}

func TestHoldEndsABatchThatNobodyIsInside(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, key := leaselocktest.New(t), types.NamespacedName{Name: "batched"}
		l, err := cluster.Client().NewLock(key, leaselock.WithBatching(time.Second))
		if err != nil {
			t.Fatal(err)
		}
		section := func(context.Context) error { return nil }
		if err := leaselock.TryDo(t.Context(), l, section); err != nil {
			t.Fatal(err)
		}
		defer cluster.Hold(key)()
		if err := leaselock.TryDo(t.Context(), l, section); !errors.Is(err, leaselock.ErrHeld) {
			t.Fatalf("got %v, want ErrHeld", err)
		}
	})
}
