package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apiruntime "k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/leaselock/leaselock"
)

// These test Claims that carry data, and belong to an object.

// bothKinds runs test for exclusive Claims and for shares. Either kind has room for one holder.
func bothKinds(
	t *testing.T, on func(*testing.T, func(*env)), test func(e *env, opts func(...leaselock.Option) []leaselock.Option),
) {
	t.Helper()
	for name, kind := range map[string][]leaselock.Option{
		"exclusive": {anHour}, "share": {anHour, leaselock.WithLimit(1)},
	} {
		t.Run(name, func(t *testing.T) {
			on(t, func(e *env) {
				test(e, func(more ...leaselock.Option) []leaselock.Option { return slices.Concat(kind, more) })
			})
		})
	}
}

// theClaim returns the Status of the one Claim on the Lease.
func (e *env) theClaim() leaselock.Status {
	s := e.peer("observer").inspect()
	return append(s.Shares, s)[0]
}

func data(value string) leaselock.Option { return leaselock.WithData(map[string]string{"k": value}) }

func TestDataLastsAsLongAsItsClaim(t *testing.T) {
	bothKinds(t, everywhere, func(e *env, opts func(...leaselock.Option) []leaselock.Option) {
		a, rarely := e.peer("a"), leaselock.WithRenewBelow(time.Minute)
		equal(e.T, "the data in the result", a.claim("m", opts(data("<1>"))...).Data["k"], "<1>")
		must(e.T, e.peer("restarted").extend("m", opts()...))
		equal(e.T, "the data after a renewal", e.theClaim().Data["k"], "<1>")
		e.untouched(func() { a.claim("m", opts(data("<1>"), rarely)...) })
		must(e.T, a.extend("m", opts(data("2"), rarely)...))
		wantHeld(e.T, a.tryClaim("other",
			opts(leaselock.WithTakeoverIf(func(_ context.Context, held leaselock.Status) (bool, error) {
				equal(e.T, "the data that a rival is shown", held.Data["k"], "2")
				return false, nil
			}))...), "m")
		equal(e.T, "entries once it is emptied", len(a.claim("m", opts(leaselock.WithData(nil), rarely)...).Data), 0)
		a.claim("m", opts(data("3"))...)
		must(e.T, a.unclaim("m"))
		equal(e.T, "entries of the next Claim", len(a.claim("m", opts()...).Data), 0)
	})
}

func TestSixtyFourSharesWithFullDataFit(t *testing.T) {
	e := onServer(t)
	a, full := e.peer("a"), strings.Repeat("x", 1024-len(`{"k":""}`))
	for i := range 64 {
		a.claim(fmt.Sprintf("%01024d", i), anHour, leaselock.WithLimit(64), data(full),
			leaselock.WithReason(full[:256]))
	}
	equal(t, "the last share's data", a.inspect().Shares[63].Data["k"], full)
}

func TestDataIsNeverDroppedForLackOfRoom(t *testing.T) {
	inMemory(t, func(e *env) {
		e.plant(coordinationv1.LeaseSpec{})
		e.edit(func(l *coordinationv1.Lease) {
			l.Annotations = map[string]string{"big": strings.Repeat("x", 256<<10-60)}
		})
		wantAPI(e.T, e.peer("a").tryClaim("m", anHour, data("1")), failed, "does not fit")
	})
}

func TestBadDataAndObjectsMakeNoRequest(t *testing.T) {
	c, reader := offline(t), controllerfake.NewClientBuilder().Build()
	good := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "elsewhere", Name: "a", UID: "1"}}
	for fix, opt := range map[string]leaselock.Option{
		"keep it to 1024":  data(strings.Repeat("<", 200)),
		"not UTF-8":        data("\xff"),
		"is nil: pass":     leaselock.WithHolderObject((*corev1.Node)(nil), scheme.Scheme, reader),
		"scheme is nil":    leaselock.WithOwner(good, nil),
		"Reader is nil":    leaselock.WithHolderObject(good, scheme.Scheme, nil),
		"to the scheme":    leaselock.WithHolderObject(good, apiruntime.NewScheme(), reader),
		"no UID":           leaselock.WithHolderObject(configMap("default", "a"), scheme.Scheme, reader),
		"beside its owner": leaselock.WithOwner(good, scheme.Scheme),
	} {
		_, err := c.Claim(t.Context(), fakeKey, "a", anHour, opt)
		wantAPI(t, err, isInvalid, fix)
	}
	_, err := offline(t, leaselock.WithOwner(good, scheme.Scheme)).NewLock(fakeKey)
	wantAPI(t, err, isInvalid, "beside its owner")
}

func TestWithOwnerStoresAReference(t *testing.T) {
	inMemory(t, func(e *env) {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "n", UID: "1"}}
		e.peer("a").claim("a", anHour, leaselock.WithOwner(node, scheme.Scheme))
		equal(e.T, "owner", e.lease().OwnerReferences[0], metav1.OwnerReference{
			APIVersion: "v1", Kind: "Node", Name: "n", UID: "1",
		})
	})
}

// holders makes objects that hold Claims: on the server, or else on a fake.
type holders struct {
	*env
	objects client.Client
	made    int
}

func (e *env) holders() *holders {
	if e.plane == nil {
		return &holders{env: e, objects: controllerfake.NewClientBuilder().Build()}
	}
	return &holders{env: e, objects: e.ctrl}
}

func (h *holders) make(name string, finalizers ...string) (*corev1.ConfigMap, leaselock.Option) {
	h.made++
	obj := configMap(h.key.Namespace, name)
	obj.UID, obj.Finalizers = types.UID(fmt.Sprint(h.made)), finalizers
	must(h.T, h.objects.Create(h.Context(), obj))
	return obj, leaselock.WithHolderObject(obj, scheme.Scheme, h.objects)
}

func TestAClaimEndsWithItsObject(t *testing.T) {
	bothKinds(t, everywhere, func(e *env, opts func(...leaselock.Option) []leaselock.Option) {
		a, h := e.peer("a"), e.holders()
		first, asFirst := h.make("first", "example.com/keep")
		second, asSecond := h.make("second")
		a.claim("first", opts(asFirst, data("old"))...)
		must(e.T, h.objects.Delete(e.Context(), first))
		wantHeld(e.T, a.tryClaim("second", opts(asSecond)...), "first")
		a.claim("first", opts(asFirst)...) // It is terminating, and can still renew.
		wantErr(e.T, e.at("other").peerSharing(a).tryClaim("first", opts(asFirst)...), leaselock.ErrNotHeld)

		must(e.T, h.objects.Patch(e.Context(), first,
			client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`))))
		wantHeld(e.T, a.tryClaim("second", opts()...), "first")
		a.claim("second", opts(asSecond, data("old"))...)

		// An object of the same name is another holder.
		must(e.T, h.objects.Delete(e.Context(), second))
		_, asNamesake := h.make("second")
		wantErr(e.T, a.extend("second", opts(asNamesake)...), leaselock.ErrNotHeld)
		equal(e.T, "entries that it inherits", len(a.claim("second", opts(asNamesake)...).Data), 0)
		e.untouched(func() { wantAPI(e.T, a.tryClaim("second", opts(asSecond)...), apierrors.IsConflict, "replaced") })
		must(e.T, a.unclaim("second"))
		wantAPI(e.T, a.tryClaim("first", opts(asFirst)...), apierrors.IsNotFound)
		equal(e.T, "holder", e.holder(), "")
	})
}

// failingReader is a client.Reader whose Get fails.
type failingReader struct {
	client.Reader
	err error
}

func (r failingReader) Get(context.Context, client.ObjectKey, client.Object, ...client.GetOption) error {
	return r.err
}

func TestAFailedReadProvesNothingGone(t *testing.T) {
	inMemory(t, func(e *env) {
		a, h := e.peer("a"), e.holders()
		first, asFirst := h.make("first")
		second, _ := h.make("second")
		a.claim("first", anHour, asFirst)
		for _, failure := range []error{
			apierrors.NewForbidden(corev1.Resource("configmaps"), "first", errors.New("no")),
			apierrors.NewGenericServerResponse(http.StatusNotFound, "", schema.GroupResource{}, "",
				"no backend", 0, true),
			apierrors.NewGenericServerResponse(http.StatusNotFound, "", schema.GroupResource{}, "", "", 0, false),
		} {
			err := a.tryClaim("second", anHour,
				leaselock.WithHolderObject(second, scheme.Scheme, failingReader{err: failure}))
			wantAPI(e.T, err, func(err error) bool { return err != nil && !apierrors.IsNotFound(err) },
				`whether "first" is gone`)
			equal(e.T, "holder", e.holder(), "first")
			// A renewal reads nothing.
			a.claim("first", anHour, leaselock.WithHolderObject(first, scheme.Scheme, failingReader{err: failure}))
		}
		a.claim("second", anHour, leaselock.WithHolderObject(second, scheme.Scheme, h.objects), takeOverFrom("first"))
	})
}

const holderFeature = "WithHolderObject"

func TestWithHolderObjectNeedsOnlyItsDocumentedVerb(t *testing.T) {
	e := onServer(t)
	h := e.holders()
	first, asFirst := h.make("first")
	second, _ := h.make("second")
	e.peer("a").claim("first", anHour, asFirst)
	must(t, e.ctrl.Delete(t.Context(), first))
	rule := rbacv1.PolicyRule{
		APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: documentedVerbs(t)[holderFeature],
	}
	live, err := client.New(e.plane.User(t, e.key.Namespace, rule), client.Options{})
	must(t, err)
	e.peer("b").claim("second", anHour, leaselock.WithHolderObject(second, scheme.Scheme, live))
}

// existenceLock is a hand-made lock that is held for as long as its Lease exists, with an empty spec.
func (e *env) existenceLock(ctx context.Context, section func(context.Context) error) error {
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: e.key.Namespace, Name: e.key.Name}}
	for {
		_, err := e.admin.Create(ctx, lease, metav1.CreateOptions{})
		if err == nil {
			return errors.Join(section(ctx), e.admin.Delete(ctx, e.key.Name, metav1.DeleteOptions{}))
		}
		if !apierrors.IsAlreadyExists(err) {
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func TestARollingUpgradeFromALockThatIsHeldByExisting(t *testing.T) {
	everywhere(t, func(e *env) {
		// Under the same name, that lock's hold is free to ours.
		must(e.T, e.existenceLock(e.Context(), func(ctx context.Context) error {
			return leaselock.TryDo(ctx, e.peer("a").lock(), nothing)
		}))

		type replica = func(context.Context, func(context.Context) error) error
		ours := func(ctx context.Context, section func(context.Context) error) error {
			return leaselock.Do(ctx, e.peer("new").lockOn("pool-v2"), section)
		}
		both := func(ctx context.Context, section func(context.Context) error) error {
			return e.existenceLock(ctx, func(ctx context.Context) error { return ours(ctx, section) })
		}
		for _, sideBySide := range [][]replica{{e.existenceLock, both}, {both, ours}} {
			s := section{anyToken: true}
			together(4, func(i int) {
				for range 3 {
					if err := sideBySide[i%2](e.Context(), s.run); err != nil {
						e.Error(err)
					}
				}
			})
			equal(e.T, "entries", s.entries.Load(), 12)
		}
	})
}
