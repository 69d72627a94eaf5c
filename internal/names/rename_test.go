package names_test

import (
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/names"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/testing/memlease"
)

func TestRenameEndsWithOneName(t *testing.T) {
	owner, other := types.NamespacedName{Name: "owner"}, types.NamespacedName{Name: "other"}
	for _, c := range []struct {
		newHas     types.NamespacedName
		fails      bool
		old, fresh string
	}{
		{names.AnyOwner, false, "", "owner"},
		{owner, false, "", "owner"}, // An earlier attempt crashed.
		{other, true, "owner", "other"},
	} {
		leases, format := &memstore.Store{}, record.NameFormat{EntityType: "app", Prefix: record.Prefix}
		entry := func(name string, has types.NamespacedName) names.Entry {
			e := names.Entry{
				Lease: memlease.New(leases, format.LeaseName(name)), Format: format, Name: name,
				LockTTL: time.Minute,
			}
			if has != names.AnyOwner {
				if err := e.Register(t.Context(), has); err != nil {
					t.Fatal(err)
				}
			}
			return e
		}
		from, to := entry("old", owner), entry("new", c.newHas)
		err := names.Rename(t.Context(), from, to, owner)
		old, _ := from.Owner(t.Context())
		fresh, _ := to.Owner(t.Context())
		if (err != nil) != c.fails || old.Name != c.old || fresh.Name != c.fresh {
			t.Errorf("with the new name %v's: got %v, and the owners %q and %q", c.newHas, err, old.Name, fresh.Name)
		}
	}
}
