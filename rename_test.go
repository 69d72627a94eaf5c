package leaselock_test

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test that a name is neither lost nor kept wrongly.

func TestOnlyTheRegistryEndsARegistration(t *testing.T) {
	everywhere(t, func(e *env) {
		ctx, admin := e.Context(), e.at(theNameLease).peer("admin")
		r := admin.names()
		must(e.T, r.Register(ctx, "", "the-name", app1))
		must(e.T, admin.ForceRelease(ctx, admin.inspect(), leaselock.WithDeleteOnRelease()))
		wantHeld(e.T, admin.unclaim("none"), "none")
		wantHeld(e.T, admin.tryClaim("none", anHour, takeOverFrom("none")), "none")
		must(e.T, r.TryLock(ctx, "", "the-name"))
		for seen, err := range admin.List(ctx, e.key.Namespace, nil) {
			must(e.T, err)
			must(e.T, admin.ForceRelease(ctx, seen, leaselock.WithDeleteOnRelease()))
		}
		equal(e.T, "holder", admin.e.holder(), "none")
		equal(e.T, "pruned", admin.prune(nil, 0), 0)
		wantAPI(e.T, r.Register(ctx, "", "the-name", app2), apierrors.IsAlreadyExists)
		must(e.T, r.TryLock(ctx, "", "the-name"))
	})
}

// One rename is stopped before each of its requests in turn, while the opposite one runs.
func TestOppositeRenamesLeaveTheOwnerAName(t *testing.T) {
	for _, both := range []bool{false, true} {
		for stopAt := range int32(8) {
			inMemory(t, func(e *env) {
				a, ctx := e.peer("a"), e.Context()
				must(e.T, e.peer("b").names().Register(ctx, "", "a", app1))
				if both {
					must(e.T, e.peer("b").names().Register(ctx, "", "b", app1))
				}
				var requests atomic.Int32
				last := "" // the name that the last Rename to succeed gave
				a.tap.Set(func(c testenv.Call) (*http.Response, error) {
					if requests.Add(1)-1 == stopAt && e.peer("b").names().Rename(ctx, "", "b", "a", app1) == nil {
						last = "a"
					}
					return c.Send()
				})
				if a.names().Rename(ctx, "", "a", "b", app1) == nil {
					if _, err := a.names().Owner(ctx, "", "b"); err == nil || last == "" {
						last = "b"
					}
				}
				if last == "" {
					e.Fatalf("with a stop at request %d neither Rename succeeded", stopAt)
				}
				e.owns(last, app1)
			})
		}
	}
}

func TestARenameThatIsCancelledTakesTheNewNameBack(t *testing.T) {
	for name, then := range map[string]testenv.Hook{
		"the reply arrives": testenv.Call.Send, "the reply is lost": loseReply,
	} {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			a := e.peer("a")
			must(t, a.names().Register(e.Context(), "", "old", app1))
			ctx, cancel := context.WithCancel(e.Context())
			a.tap.Once("create", func(c testenv.Call) (*http.Response, error) {
				defer cancel()
				return then(c)
			})
			wantErr(t, a.names().Rename(ctx, "", "old", "new", app1), context.Canceled)
			e.owns("new", types.NamespacedName{})
			must(t, a.names().TryLock(e.Context(), "", "old"))
		})
	}
}

func TestARenameThatMayNotDeleteSaysWhatStands(t *testing.T) {
	e := onServer(t)
	r := e.peerAs(e.plane.User(t, e.key.Namespace, testenv.LeaseRule("get", "create", "patch")), "a").
		names(leaselock.WithTTL(time.Hour))
	must(t, r.Register(e.Context(), "", "old", app1))
	for range 2 {
		wantAPI(t, r.Rename(e.Context(), "", "old", "new", app1), apierrors.IsForbidden, `"delete"`,
			`both this name and "new"`)
	}
	must(t, e.peer("admin").names().Rename(e.Context(), "", "old", "new", app1)) // Neither was left locked.
	e.owns("old", types.NamespacedName{})
}
