package leaselock_test

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

const (
	korifiPrefix = "coordination.cloudfoundry.org/"
	theNameLease = "n-23d52b682183ce677443e399507b80c921c68a69" // my-type::the-name
)

var (
	app1 = types.NamespacedName{Namespace: "space", Name: "app-1"}
	app2 = types.NamespacedName{Namespace: "space", Name: "app-2"}
)

// names returns a Registry in Korifi's format, whose default namespace is the test's.
func (p *peer) names(opts ...leaselock.Option) *leaselock.Registry {
	p.e.Helper()
	r, err := p.NewRegistry("my-type",
		append(opts, leaselock.WithNamespace(p.e.key.Namespace), leaselock.WithAnnotationPrefix(korifiPrefix))...)
	must(p.e.T, err)
	return r
}

// owns checks who has name. An empty owner means that it is absent.
func (e *env) owns(name string, want types.NamespacedName) {
	e.Helper()
	got, err := e.peer("reader").names().Owner(e.Context(), "", name)
	if want.Name == "" {
		wantAPI(e.T, err, apierrors.IsNotFound)
		return
	}
	must(e.T, err)
	equal(e.T, "owner", got, want)
}

func TestRegisterAndDeregister(t *testing.T) {
	conformance(t, func(e *env) {
		ctx, a := e.Context(), e.peer("a")
		r := a.names()
		for _, name := range []string{
			"the-name", "The-Name", "", "a/b \"~", "池", "\xff", "\xfe", strings.Repeat("é", 1<<18),
		} {
			must(e.T, r.Register(ctx, "", name, app1))
			wantAPI(e.T, r.Register(ctx, "", name, app1), apierrors.IsAlreadyExists)
			wantAPI(e.T, r.Register(ctx, "", name, app2), apierrors.IsAlreadyExists)
			e.owns(name, app1)
		}
		other, err := a.NewRegistry("other-type")
		must(e.T, err)
		must(e.T, other.Register(ctx, e.key.Namespace, "the-name", app2))
		must(e.T, r.Register(ctx, "kube-public", e.key.Namespace, app2))
		e.owns(e.key.Namespace, types.NamespacedName{})

		must(e.T, r.Deregister(ctx, "", "the-name", app1))
		must(e.T, r.Deregister(ctx, "", "the-name", app1))
		must(e.T, r.Register(ctx, "", "the-name", app2))
		must(e.T, r.Deregister(ctx, "", "the-name", app1)) // The old owner's deletion is repeated.
		e.owns("the-name", app2)
		must(e.T, r.TryLock(ctx, "", "the-name"))
		must(e.T, r.ForceDeregister(ctx, "", "the-name"))
		must(e.T, r.ForceDeregister(ctx, "", "the-name"))
		e.owns("the-name", types.NamespacedName{})
	})
}

func TestConcurrentRegistrationsAndLocksHaveOneWinner(t *testing.T) {
	everywhere(t, func(e *env) {
		var registered, locked atomic.Int32
		together(20, func(i int) {
			r := e.peer("a").names()
			if r.Register(e.Context(), "", "n", types.NamespacedName{Name: strconv.Itoa(i)}) == nil {
				registered.Add(1)
			}
			if r.TryLock(e.Context(), "", "n") == nil {
				locked.Add(1)
			}
		})
		equal(e.T, "registered", registered.Load(), 1)
		equal(e.T, "locked", locked.Load(), 1)
	})
}

func TestLockingAName(t *testing.T) {
	everywhere(t, func(e *env) {
		ctx, r, stored := e.Context(), e.peer("a").names(), e.at(theNameLease)
		wantAPI(e.T, r.TryLock(ctx, "", "the-name"), apierrors.IsNotFound)
		wantAPI(e.T, r.Unlock(ctx, "", "the-name"), apierrors.IsNotFound)
		must(e.T, r.Register(ctx, "", "the-name", app1))
		atRest := func() {
			lease := stored.lease()
			equal(e.T, "spec", lease.Spec.String(),
				(&coordinationv1.LeaseSpec{HolderIdentity: ptr.To("none")}).String())
			equal(e.T, "annotations", len(lease.Annotations), 5)
			for key, want := range map[string]string{
				"entity-type": "my-type", "namespace": e.key.Namespace, "name": "the-name", "owner-namespace": "space",
				"owner-name": "app-1",
			} {
				equal(e.T, key, lease.Annotations[korifiPrefix+key], want)
			}
		}
		atRest()
		wantErr(e.T, r.Unlock(ctx, "", "the-name"), leaselock.ErrNotHeld)
		must(e.T, r.TryLock(ctx, "", "the-name"))
		equal(e.T, "holder", stored.holder(), "locked")
		wantHeld(e.T, r.TryLock(ctx, "", "the-name"), "locked")
		must(e.T, e.peer("another replica").names().Unlock(ctx, "", "the-name"))
		atRest()
	})
}

func TestKorifisOlderRecordsAndAbandonedLocks(t *testing.T) {
	everywhere(t, func(e *env) {
		ctx, r := e.Context(), e.peer("a").names(leaselock.WithTTL(2*time.Second))
		e.at(theNameLease).plant(coordinationv1.LeaseSpec{HolderIdentity: ptr.To("locked")})
		owner, err := r.Owner(ctx, "", "the-name")
		must(e.T, err)
		equal(e.T, "owner", owner, types.NamespacedName{})

		// First Korifi's lock is abandoned, then one of ours.
		time.Sleep(wantHeld(e.T, r.TryLock(ctx, "", "the-name"), "locked").RetryAfter)
		must(e.T, r.TryLock(ctx, "", "the-name"))
		time.Sleep(wantHeld(e.T, r.Rename(ctx, "", "the-name", "new", app1), "locked").RetryAfter)
		must(e.T, r.Rename(ctx, "", "the-name", "new", app1))
		e.owns("the-name", types.NamespacedName{})
		e.owns("new", app1)
	})
}

func TestRename(t *testing.T) {
	conformance(t, func(e *env) {
		ctx, r := e.Context(), e.peer("a").names()
		must(e.T, r.Register(ctx, "", "old", app1))
		must(e.T, r.Register(ctx, "", "taken", app2))
		must(e.T, r.Rename(ctx, "", "old", "old", app1))
		wantAPI(e.T, r.Rename(ctx, "", "old", "taken", app1), apierrors.IsAlreadyExists)
		wantErr(e.T, r.Unlock(ctx, "", "old"), leaselock.ErrNotHeld) // It was rolled back.
		wantErr(e.T, r.Rename(ctx, "", "taken", "mine", app1), leaselock.ErrNotHeld)
		wantAPI(e.T, r.Rename(ctx, "", "absent", "mine", app1), apierrors.IsNotFound)

		for range 2 {
			must(e.T, r.Rename(ctx, "", "old", "new", app1))
			e.owns("old", types.NamespacedName{})
			e.owns("new", app1)
		}
		must(e.T, r.Register(ctx, "", "old", app2))
		must(e.T, r.Rename(ctx, "", "old", "new", app1)) // A late replay spares the name's next owner.
		e.owns("old", app2)

		// A crash after the new name was registered.
		must(e.T, r.TryLock(ctx, "", "new"))
		must(e.T, r.Register(ctx, "", "newer", app1))
		must(e.T, r.Rename(ctx, "", "new", "newer", app1))
		e.owns("new", types.NamespacedName{})
	})
}

func TestARenameThatIsCutShortUnlocksTheOldName(t *testing.T) {
	e := onServer(t)
	a := e.peer("a")
	r := a.names()
	must(t, r.Register(e.Context(), "", "the-name", app1))
	ctx, cancel := context.WithCancel(e.Context())
	a.tap.Once("create", func(c testenv.Call) (*http.Response, error) {
		cancel()
		return unreachable(c)
	})
	wantErr(t, r.Rename(ctx, "", "the-name", "new", app1), context.Canceled)
	equal(t, "holder", e.at(theNameLease).holder(), "none")

	a.tap.Once("delete", failWith(apierrors.NewForbidden(coordinationv1.Resource("leases"), "", errors.New("no"))))
	wantAPI(t, r.Rename(e.Context(), "", "the-name", "new", app1), apierrors.IsForbidden, `"delete"`)
	equal(t, "holder", e.at(theNameLease).holder(), "none")
}

func TestTheRegistrySurvivesLostReplies(t *testing.T) {
	e := onServer(t)
	a := e.peer("a")
	ctx, r := e.Context(), a.names()
	a.tap.Once("create", loseReply)
	must(t, r.Register(ctx, "", "n", app1))
	a.tap.Once("patch", loseReply)
	must(t, r.TryLock(ctx, "", "n"))
	a.tap.Once("patch", loseReply)
	must(t, r.Unlock(ctx, "", "n"))
	a.tap.Once("delete", func(c testenv.Call) (*http.Response, error) {
		resp, err := loseReply(c)
		return resp, errors.Join(err, e.peer("b").names().Register(ctx, "", "n", app2))
	})
	must(t, r.ForceDeregister(ctx, "", "n"))
	e.owns("n", app2)
}

func TestADryRunAnswersAndWritesNothing(t *testing.T) {
	everywhere(t, func(e *env) {
		must(e.T, e.peer("a").names().Register(e.Context(), "", "the-name", app1))
		must(e.T, e.peer("a").names().Register(e.Context(), "", "taken", app2))
		dry := e.peer("dry")
		r := dry.names()
		ctx := admission.NewContextWithRequest(e.Context(), admission.Request{
			AdmissionRequest: admissionv1.AdmissionRequest{DryRun: ptr.To(true)},
		})
		e.at(theNameLease).untouched(func() {
			must(e.T, r.Register(ctx, "", "new", app1))
			wantAPI(e.T, r.Register(ctx, "", "the-name", app2), apierrors.IsAlreadyExists)
			must(e.T, r.TryLock(ctx, "", "the-name"))
			must(e.T, r.Unlock(ctx, "", "the-name"))
			must(e.T, r.Rename(ctx, "", "the-name", "new", app1))
			wantAPI(e.T, r.Rename(ctx, "", "the-name", "taken", app1), apierrors.IsAlreadyExists)
			must(e.T, r.Deregister(ctx, "", "the-name", app1))
			must(e.T, r.ForceDeregister(ctx, "", "the-name"))
		})
		e.owns("new", types.NamespacedName{})
		equal(e.T, "writes", dry.tap.Writes(), 0)
	})
}

func TestBadRegistryInputMakesNoRequest(t *testing.T) {
	c, ctx := offline(t), t.Context()
	for _, entityType := range []string{"", "a::b", "a:"} {
		_, err := c.NewRegistry(entityType)
		wantAPI(t, err, isInvalid, "entity type")
	}
	for _, option := range []leaselock.Option{
		leaselock.WithAnnotationPrefix("a b"), leaselock.WithAnnotationPrefix(""), leaselock.WithSharedCount(),
	} {
		_, err := c.NewRegistry("t", option)
		wantAPI(t, err, isInvalid, "With")
	}
	r, err := c.NewRegistry("t")
	must(t, err)
	wantAPI(t, r.Register(ctx, "Bad", "n", app1), isInvalid, "namespace")
	wantAPI(t, r.Register(ctx, "default", "n", types.NamespacedName{}), isInvalid, "owner")
	wantAPI(t, r.Deregister(ctx, "default", "n", types.NamespacedName{}), isInvalid, "owner")
	wantAPI(t, r.Rename(ctx, "default", "n", "m", types.NamespacedName{Namespace: "Bad", Name: "a"}), isInvalid,
		"namespace")
}
